"""Config files as people save them."""

import base64
import json
from collections import UserDict, UserList

import pytest

from zeroimpl.config import ConfigError, ConfigWarning, load_config, read_config

RAW = {"gradient_clipping": 0.5, "zero_optimization": {"stage": 3, "sub_group_size": 1e9}}
CLEAN = json.dumps(RAW, indent=2)
RELAXED = """// Größe
{
  gradient_clipping: 0.5  # half
  "zero_optimization": {"stage": 3, /* per rank */ "sub_group_size": 1e9,},
}
"""


@pytest.mark.parametrize("text", [CLEAN, RELAXED], ids=["json", "hjson"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, text, encoding, newline):
    path = tmp_path / "config.json"
    path.write_text(text, encoding=encoding, newline=newline)
    assert read_config(path) == RAW
    assert load_config(str(path)).zero_optimization.stage == 3


@pytest.mark.parametrize("end", ["", ",", ", // why", " # why", " ,# why"])
@pytest.mark.parametrize("word", ["run1", "nullable", "Nonesuch", "a-b.c"])
def test_an_unquoted_word_ends_at_a_comma_or_a_comment(word, end):
    assert read_config(f'{{"name": {word}{end}\n"on": true}}') == {"name": word, "on": True}


@pytest.mark.parametrize("written", ["007", "2024-01-02", "!!str no"])
def test_yaml_keeps_a_name_as_it_is_written(written, tmp_path):
    (path := tmp_path / "config.yaml").write_text(f"wandb:\n  group: {written}")
    assert load_config(path).wandb.group == written.removeprefix("!!str ")


@pytest.mark.parametrize("end", [",", ", // why", " # why", " ,# why"])
@pytest.mark.parametrize("name", ["run 1", "/data/${USER}", "s3://runs/1"])
def test_an_unquoted_name_must_end_its_line(name, end):
    text = '{"tensorboard": {\n"job_name": NAME\n"enabled": true, // on\n}}'
    expected = {"tensorboard": {"job_name": name, "enabled": True}}
    assert read_config(text.replace("NAME", name)) == expected
    assert read_config(text.replace("NAME", f'"{name}"{end}')) == expected
    with pytest.raises(ConfigError, match=r"line 2: .* in quotes"):
        read_config(text.replace("NAME", name + end))


def test_a_comment_does_not_change_the_type_of_a_number():
    text = '{"optimizer": {"type": "Adam", "params": {"betas": [0.0, 0.99], "steps": 5 }}}'
    assert repr(read_config(f"{text} // why")) == repr(json.loads(text))


def test_infinity_as_python_writes_it(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"steps_per_print": float("inf"), "train_batch_size": 4}))
    config = load_config(path)
    assert (config.steps_per_print, config.train_batch_size) == (None, 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"fp16": {"enabled": true, "enabled": false}}', '"enabled" appears twice'),
        ("{\n stage: 1\n stage: 2\n}", '"stage" appears twice'),
        ('{\n"stage" 3\n}', "line 2"),
        ('{"stage": 3\n', "missing quote or bracket"),
        ('{"stage": 3 /* note', "ends inside a comment"),
        ('{"stage": 1e999,}', "too large"),
        (" \n", "is empty"),
        ("```json\n{}\n```", "Markdown"),
        ("[1]", "one block of keys"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
        pytest.param(" " * 2**21, "larger than 1 MiB", id="large"),
    ],
)
def test_broken_files_name_the_file_and_the_cause(tmp_path, text, cause):
    path = tmp_path / "config.json"
    path.write_text(text)
    with pytest.raises(ConfigError, match=rf"config\.json: .*{cause}"):
        load_config(path)


def test_sources_that_are_not_files(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.json: No such file"):
        load_config(tmp_path / "absent.json")
    with pytest.raises(ConfigError, match="not a list"):
        load_config([])


YAML = """# Größe
gradient_clipping: .5
zero_optimization:
  <<: {stage: 2}
  stage: 3  # wins over the merged one
  sub_group_size: 1e9
"""


@pytest.mark.parametrize("name", ["config.yaml", "config.YML"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml(tmp_path, name, encoding):
    (tmp_path / name).write_text(YAML, encoding=encoding, newline="\r\n")
    assert read_config(tmp_path / name) == RAW


def test_yaml_scalars_mean_what_they_seem_to(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "train_batch_size: 1_000\nsteps_per_print: .inf\ngradient_clipping:\nfp16: off\n"
        "csv_monitor: {enabled: yes, job_name: '2024-01-02'}\nwandb: {enabled: no, group: 7}\n"
        "optimizer: {type: SGD, params: {lr: 1e-4, nesterov: no, momentum: 0}}\n"
        "scheduler: None\n_comment: one\n_comment: two\nwords: [no, 'no', None, 'None']\n"
    )
    assert read_config(path)["words"] == [False, "no", None, "None"]
    with pytest.warns(ConfigWarning, match="words"):
        config = load_config(path)
    assert (config.train_batch_size, config.steps_per_print, config.scheduler) == (1000, None, None)
    assert (config.gradient_clipping, config.csv_monitor.enabled) == (1, True)
    assert (config.csv_monitor.job_name, config.wandb.group) == ("2024-01-02", "7")
    assert config.optimizer.params == {"lr": 1e-4, "nesterov": False, "momentum": 0}


def doubling(levels, form):
    lines = (f"a{n}: &a{n} " + form.replace("X", f"*a{n - 1}") for n in range(1, levels))
    return "\n".join(["a0: &a0 {key: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("fp16:\n  enabled: true\n  enabled: false", '"enabled" appears twice'),
        ("fp16: {<<: {}, enabled: true, enabled: false}", '"enabled" appears twice'),
        ("gradient_clipping: {{ clip }}", "line 1: .*in quotes"),
        ("%YAML 1.9\n---\na: 1", "is not YAML"),
        ("fp16:\n\tenabled: true", "line 2, column 1"),
        ("a: 1\n---\nb: 2", "another document"),
        ("a: !!python/name:os.getcwd", "could not determine a constructor"),
        ("a: !!bool maybe", "is not YAML"),
        ("a: \x01", "unacceptable character"),
        ("a: &a [*a]", "nested too deeply"),
        ("# nothing", "one block of keys"),
        pytest.param("- " * 200_000, "nested too deeply", id="deep"),
        pytest.param(doubling(30, "[X, X]"), "10,000 values", id="lists that double"),
        pytest.param(doubling(30, "{<<: [X, X]}"), "10,000 values", id="merges that double"),
    ],
)
def test_broken_yaml(tmp_path, text, cause):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    with pytest.raises(ConfigError, match=rf"config\.yaml: .*{cause}"):
        load_config(path)


def test_a_dict_pasted_from_python():
    text = """{
        'amp': {'enabled': False, 'level': None},  # it's old
        "words": [True, auto, Infinity], 'quoted': ['a: True,', "b: None}"],
        name: True story
        bare: None, strict: null, // and Hjson's own spellings
        'last': True
    }"""
    assert read_config(text) == {
        "amp": {"enabled": False, "level": None},
        "words": [True, "auto", float("inf")],
        "quoted": ["a: True,", "b: None}"],
        "name": "True story",
        "bare": None,
        "strict": None,
        "last": True,
    }


@pytest.mark.parametrize(("name", "text"), [("a.json", CLEAN), ("a.yaml", YAML)])
def test_no_break_spaces_from_a_web_page(tmp_path, name, text):
    (tmp_path / name).write_text(text.replace(" ", "\xa0"), encoding="utf-8")
    assert read_config(tmp_path / name) == RAW
    assert read_config('{"name":\xa0"a\xa0b"}') == {"name": "a\xa0b"}


def test_a_name_in_a_legacy_code_page_is_not_guessed_at(tmp_path):
    (tmp_path / "a.json").write_text('{"csv_monitor": {"output_path": "Größe"}}', encoding="cp1252")
    with pytest.raises(ConfigError, match=r"output_path: .*save the file as UTF-8"):
        load_config(tmp_path / "a.json")


def test_text_and_other_containers():
    assert read_config(CLEAN) == RAW
    assert read_config(base64.urlsafe_b64encode(CLEAN.encode()).decode()) == RAW
    with pytest.raises(ConfigError, match=r"^config: is not JSON at line 1"):
        read_config('{"stage" 3}')
    config = load_config(UserDict(zeroimpl=UserDict(units=UserList(["a"]))))
    assert config.zeroimpl.units == ["a"]


def test_the_limits_hold_for_files_and_dicts():
    def nest(levels):
        return '{"a":' * levels + "1" + "}" * levels

    assert read_config(nest(32)) == json.loads(nest(32))
    endless = {}
    endless["again"] = endless
    for source in (nest(33), json.loads(nest(33)), endless):
        with pytest.raises(ConfigError, match="more than 32 levels"):
            load_config(source)
    with pytest.raises(ConfigError, match="more than 10,000 values"):
        load_config({str(number): 0 for number in range(10_000)})

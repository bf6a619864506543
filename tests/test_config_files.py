"""Config files as people save them, and the reference page."""

import json
from pathlib import Path

import pytest

from zeroimpl.config import ConfigError, load_config, read_config
from zeroimpl.config.screening import inner_block, walk_blocks

RAW = {"gradient_clipping": 0.5, "zero_optimization": {"stage": 3, "sub_group_size": 1e9}}
CLEAN = json.dumps(RAW, indent=2)
RELAXED = """// Größe
{
  gradient_clipping: 0.5  # half
  "zero_optimization": {"stage": 3, /* per rank */ "sub_group_size": 1e9,},
}
"""


@pytest.mark.parametrize("text", [CLEAN, RELAXED], ids=["json", "hjson"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, text, encoding, newline):
    path = tmp_path / "config.json"
    path.write_text(text, encoding=encoding, newline=newline)
    assert read_config(path) == RAW
    assert load_config(str(path)).zero_optimization.stage == 3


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


def reference_table(block):
    """The table that docs/config.md must have for a block."""
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in block.model_fields.items():
        assert field.description, f"{name} has no docstring"
        if field.is_required():
            default = "required"
        elif field.default is None:
            default = "unset"
        elif inner_block(block, name):
            default = "block"
        else:
            default = f"`{json.dumps(field.default)}`"
        rows.append(f"| `{name}` | {default} | {field.description} |")
    return "\n".join(rows) + "\n\n"


def test_the_reference_matches_the_schema():
    page = (Path(__file__).parents[1] / "docs" / "config.md").read_text(encoding="utf-8")
    for path, block in walk_blocks():
        table = reference_table(block)
        assert table in page, f"docs/config.md needs this for {path or 'the top level'}:\n{table}"

"""Whatever the loader is given, it returns a config that loads again or raises a `ConfigError`.

Set ZEROIMPL_FUZZ_EXAMPLES for a longer search.
"""

import io
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from zeroimpl.config import Config, ConfigError, load_config, read_config
from zeroimpl.config.effects import effects
from zeroimpl.config.foreign_keys import FOREIGN_KEYS, KeyGroup
from zeroimpl.config.offload import AIO_IN_OFFLOAD
from zeroimpl.config.screening import inner_block, join
from zeroimpl.config.tidy import tidy

pytestmark = pytest.mark.filterwarnings("ignore::zeroimpl.config.ConfigWarning")
fuzz = settings(
    max_examples=int(os.environ.get("ZEROIMPL_FUZZ_EXAMPLES", 150)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

CLEAN = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.5,
    "communication_data_type": "bf16",
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-05, "betas": [0.9, 0.95]}},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": False,
        "reduce_bucket_size": 500000000,
        "offload_param": {"device": "cpu"},
    },
}


def rule_paths(rules):
    for key, rule in rules.items():
        yield (key,)
        if isinstance(rule, KeyGroup):
            yield from ((key, *rest) for rest in rule_paths(rule.keys))


def key_paths(block=Config, path=""):
    yield from rule_paths(FOREIGN_KEYS.get(path, {}))
    yield from ((key,) for key in (AIO_IN_OFFLOAD if "offload" in path else ()))
    for key in (*block.model_fields, *block.aliases):
        yield (key,)
        if inner := inner_block(block, field := block.aliases.get(key, key)):
            yield from ((key, *rest) for rest in key_paths(inner, join(path, field)))


PATHS = list(key_paths())
WORDS = [
    "auto",
    "true",
    "False",
    "none",
    "nvme",
    "cpu",
    "fp16",
    "1e9",
    "-1",
    "inf",
    "nan",
    "",
    "$X",
]
keys = st.sampled_from(sorted({path[-1] for path in PATHS})) | st.text(max_size=5) | st.integers()
scalars = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 3, 4096, 10**400, b"1", *WORDS]),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)
)


def loads_or_is_refused(source):
    try:
        config = load_config(source)
    except ConfigError as error:
        assert error.problems and all(": " in problem for problem in error.problems)
    else:
        assert list(effects(config))
        assert repr(load_config(config.model_dump()).model_dump()) == repr(config.model_dump())


def as_yaml(value, flow_style=False):
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = flow_style
    yaml.dump(value, text := io.StringIO())
    return text.getvalue()


def saved(data, suffix, use):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"config{suffix}")).write_bytes(data)
        return use(path)


@fuzz
@given(st.lists(st.tuples(st.sampled_from(PATHS), values), min_size=1, max_size=4), st.booleans())
def test_any_values_under_known_keys(entries, from_clean):
    raw = json.loads(json.dumps(CLEAN)) if from_clean else {}
    for (*parents, key), value in entries:
        block = raw
        for parent in parents:
            if not isinstance(block.get(parent), dict):
                block[parent] = {}
            block = block[parent]
        block[key] = value
    loads_or_is_refused(raw)


PIECES = [
    *"{}[],:\"'#\\\n\t &*!|>?-%\0",
    "/*",
    "//",
    "'''",
    "<<",
    "!!int ",
    "!!set ",
    "\\u",
    "e999",
]
edits = st.tuples(
    st.integers(0, 400),
    st.integers(0, 12),
    st.sampled_from([piece.encode() for piece in PIECES]) | st.binary(max_size=3),
)


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
@fuzz
@given(st.lists(edits, min_size=1, max_size=4))
def test_damaged_files(suffix, changes):
    data = (json.dumps(CLEAN, indent=1) if suffix == ".json" else as_yaml(CLEAN)).encode()
    for place, length, piece in changes:
        place %= len(data) + 1
        data = data[:place] + piece + data[place + length :]
    saved(data, suffix, loads_or_is_refused)


def respelt(value, random, key=None):
    if isinstance(value, dict):
        items = [(k, respelt(inner, random, k)) for k, inner in value.items()]
        return dict(random.sample(items, len(items)))
    if isinstance(value, list):
        return [respelt(item, random) for item in value]
    if isinstance(value, str):
        return value if key == "type" else random.choice([value.upper(), f" {value.title()} "])
    if isinstance(value, bool):
        return random.choice([value, str(value), str(value).lower(), str(value).upper()])
    return random.choice([value, float(value), str(value), f"{value:e}"])


@settings(fuzz, max_examples=fuzz.max_examples // 3)
@given(
    st.randoms(use_true_random=False),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([".json", ".yaml"]),
)
def test_every_way_of_saving_gives_the_clean_result(random, encoding, newline, suffix):
    leftovers = {"amp": {"enabled": False}, "steps_per_print": "auto"}
    raw = {**respelt({**CLEAN, **leftovers}, random), "scheduler": None}
    if suffix == ".json":
        text = "// a comment\n" + json.dumps(raw, indent=1)[:-2] + ",\n}"
    else:
        text = as_yaml(raw, flow_style=random.choice([None, False]))
    config = saved(text.replace("\n", newline).encode(encoding), suffix, load_config)
    assert config.model_dump() == load_config(CLEAN).model_dump()
    assert load_config(tidy(read_config(config))).model_dump() == config.model_dump()

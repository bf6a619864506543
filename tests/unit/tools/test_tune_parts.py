"""Changes to a config, finding its file, verdicts and guards, all without a process."""

import errno
import json
import os
import re
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from zeroimpl.compat.alias import AfterImport
from zeroimpl.config import ConfigError, load_config, read_config
from zeroimpl.tools.tune import changes as keys
from zeroimpl.tools.tune.changes import changed, values_of
from zeroimpl.tools.tune.config_file import find_config_file, write_config
from zeroimpl.tools.tune.guards import _SAVERS, _WRITERS, Guards
from zeroimpl.tools.tune.messages import RecordWriter, exhausted, facts_of, read_records
from zeroimpl.tools.tune.verdict import Ending, Outcome, TrialSettings, judge

SETTINGS = TrialSettings(warmup=2, steps=4)
ENGINE = {"kind": "engine", "values": {keys.STAGE: 2}, "work": {}}


def test_a_change_keeps_all_else_as_it_was_written():
    zero = {"stage": 3, "reduce_bucket_size": "auto", "prefetch_bucket_size": "auto"}
    zero |= {"stage3_max_live_parameters": 1e9, "allgather_partitions": True}
    config = {"_comment": "mine", "zero_optimization": zero, "bfloat16": {"enabled": "auto"}}
    before = json.dumps(config)
    result = changed(
        config, {keys.PREFETCH: 5, keys.REUSE: 7, keys.LIVE: None, keys.MIN_UNIT: None}
    )
    assert json.dumps(config) == before
    del zero["stage3_max_live_parameters"]
    zero |= {"prefetch_bucket_size": 5, "stage3_max_reuse_distance": 7}
    assert json.dumps(result) == json.dumps(config)


@pytest.mark.parametrize(
    "zero",
    [
        True,
        None,
        {"stage": 2, "cpu_offload": True},
        {"stage": 2, "cpu_offload": False, "offload_optimizer": None},
        {"stage": "2", "offload_optimizer": {"device": "cpu", "pin_memory": False}},
        {"stage": 3, "max_reuse_distance": 1, "stage3_max_reuse_distance": 1},
    ],
)
def test_a_change_takes_effect_in_every_spelling(zero):
    changes = {keys.STAGE: 3, keys.OPTIMIZER_STORE: "none", keys.REUSE: 9}
    values = values_of(load_config(changed({"zero_optimization": zero}, changes)))
    assert values.items() >= changes.items()


@pytest.mark.parametrize(
    "words, replaced",
    [
        ("--deepspeed bare.json --other a.json", "--deepspeed new --other a.json"),
        ("--deepspeed_config=bare.json", "--deepspeed_config=new"),
        ("--data bare.json --ds=a.json", "--data bare.json --ds=new"),
        ("--deepspeed notes.txt b.yaml", "--deepspeed notes.txt new"),
        ("--deepspeed bare.json --deepspeed a.json", "--deepspeed bare.json --deepspeed new"),
        ("a.json b.yaml", None),
        ("--deepspeed absent.json", None),
    ],
)
def test_the_config_file_is_found_among_the_arguments(words, replaced, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bare.json").write_text("{}")
    Path("notes.txt").write_text("[1, 2]")
    Path("a.json").write_text('{"zero_optimization": {"stage": 1}}')
    Path("b.yaml").write_text("zero_optimization:\n  stage: 1\n")
    file = find_config_file(words.split())
    assert (file and " ".join(file.replaced(words.split(), Path("new")))) == replaced


@pytest.mark.parametrize("name", ["tuned.json", "tuned.yaml"])
def test_a_written_config_reads_back(name, tmp_path):
    config = {"optimizer": {"params": {"lr": 1e-5, "eps": "auto"}}}
    config["data_types"] = {"grad_accum_dtype": torch.bfloat16}
    write_config(tmp_path / name, config)
    assert read_config(tmp_path / name)["optimizer"] == config.pop("optimizer")
    found = changed(read_config(tmp_path / name), {"optimizer": None})
    assert load_config(found).data_types.grad_accum_dtype == "bfloat16"
    assert os.listdir(tmp_path) == [name]


# Verdicts


def steps(*seconds, peak=100):
    return [ENGINE, *({"kind": "step", "seconds": one, "peak": peak} for one in seconds)]


def raised(error):
    return {"kind": "error", **facts_of(error)}


def test_the_time_is_the_slowest_ranks_median_after_the_warm_up():
    records = {0: steps(None, 50, 1, 9, 1, 1), 1: steps(None, 50, 2, 2, 2, 2, peak=300)}
    result = judge(records, Ending(), SETTINGS, {keys.STAGE: 2})
    assert (result.outcome, result.seconds, result.peak) == (Outcome.TIMED, 2, 300)
    assert judge(records, Ending(), TrialSettings(2, 4, 300), {}).outcome is Outcome.TIMED
    assert judge(records, Ending(), TrialSettings(2, 4, 299), {}).outcome is Outcome.OVER_LIMIT
    assert judge(records, Ending(), SETTINGS, {keys.STAGE: 1}).outcome is Outcome.IGNORED


PEER = raised(RuntimeError("Rank 1 failed in building the engine. KeyError"))
SAVES = {"kind": "saves", "what": "writes model.pt"}


@pytest.mark.parametrize(
    "first, second, ending, outcome, words",
    [
        (steps(), [raised(torch.OutOfMemoryError())], Ending(), Outcome.OUT_OF_MEMORY, ""),
        ([PEER], [raised(MemoryError())], Ending(), Outcome.OUT_OF_MEMORY, ""),
        ([PEER], steps(), Ending(status=137), Outcome.OUT_OF_MEMORY, "SIGKILL"),
        ([PEER], steps(), Ending(status=139), Outcome.FAILED, "SIGSEGV"),
        (steps(), steps(), Ending(status=3), Outcome.FAILED, "status 3"),
        ([PEER], [raised(KeyError("x"))], Ending(), Outcome.FAILED, "KeyError: 'x'"),
        ([PEER], [raised(ConfigError("a: b", "c: d"))], Ending(), Outcome.REFUSED, "a: b; c: d"),
        (steps(1, 1), steps(1), Ending(silence=9), Outcome.HUNG, "9 s, after step 1"),
        ([{"kind": "ended"}], [], Ending(), Outcome.UNSUITED, "before it has built an engine"),
        (steps(1, 1), steps(1, 1), Ending(), Outcome.UNSUITED, "ends after 2 step(s)"),
        ([*steps(1), SAVES], steps(1), Ending(), Outcome.UNSUITED, "writes model.pt after 1"),
        ([*steps(*[1] * 5), SAVES], steps(*[1] * 5), Ending(), Outcome.TIMED, ""),
        ([{"kind": "second engine"}], [], Ending(), Outcome.UNSUITED, "second engine"),
    ],
)
def test_verdicts(first, second, ending, outcome, words):
    result = judge({0: first, 1: second}, ending, SETTINGS, {})
    assert result.outcome is outcome and words in result.reason


def test_the_config_is_taken_from_before_a_client_has_filled_it_in():
    readers = ("init", "client", "client", "engine")
    records = [{"kind": "config", "reader": one, "config": n} for n, one in enumerate(readers)]
    assert judge({0: records}, Ending(), SETTINGS, {}).config == 1


def test_what_has_run_out():
    with pytest.raises(RuntimeError) as allocator:
        torch.empty(2**60, dtype=torch.uint8)
    wrapped = ValueError("could not load")
    wrapped.__cause__ = OSError(errno.ENOMEM, "no")
    assert exhausted(allocator.value) == exhausted(wrapped) == "host"
    assert exhausted(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")) == "device"
    assert exhausted(RuntimeError("NCCL error\nCuda failure 2 'out of memory'")) == "device"
    assert exhausted(RuntimeError("Rank 0 lost its peers.\nSee if one ran out of memory.")) is None
    assert exhausted(OSError(errno.ENOSPC, "full")) == "disk"
    assert exhausted(RuntimeError("size mismatch")) is exhausted(KeyError("out of memory")) is None


def test_half_a_record_is_not_read(tmp_path):
    RecordWriter(tmp_path, 11).write("step", seconds=1)
    with (tmp_path / "rank11.jsonl").open("a") as file:
        file.write('{"kind": "st')
    assert read_records(tmp_path) == {11: [{"kind": "step", "seconds": 1}]}


# Guards


class Stopped(Exception):
    pass


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    """Guards on stand-ins for the modules, with a folder of the user's checkpoints."""

    def stop(kind, what):
        raise Stopped(what)

    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    for name in ("run/model.pt", "train.log"):
        Path(name).touch()
        os.utime(name, (1, 1))
    writer = types.SimpleNamespace(stop=stop, trains=False, pid=os.getpid())
    modules = {name: types.SimpleNamespace() for name in (*_SAVERS, *_WRITERS)}
    modules["torch.serialization"].save = lambda obj, f: "saved"
    hooks = []
    monkeypatch.setattr(sys, "addaudithook", hooks.append)
    imports = types.SimpleNamespace(add=lambda name, action: action(modules[name]))
    Guards(writer, began=2).install(imports)
    return writer, modules["torch.serialization"].save, hooks[0]


def test_a_script_may_write_a_cache_but_no_file_of_the_users_and_none_in_training(guarded):
    writer, save, _ = guarded
    assert save({}, "cache.pt") == "saved"
    with pytest.raises(Stopped, match=r"writes run/model\.pt"):
        save({}, f=Path("run/model.pt"))
    writer.trains = True
    assert save({}, sys.stdout) == "saved"  # pickling a tensor saves it to a buffer
    with pytest.raises(Stopped):
        save({}, "new.pt")


def test_a_script_may_not_clear_away_the_users_weights(guarded):
    *_, audit = guarded
    audit("open", ("train.log", "w", os.O_WRONLY | os.O_TRUNC))
    audit("open", ("run/model.pt", "r", os.O_RDONLY))
    audit("os.remove", ("run/model.pt", 7))
    audit("open", ("run", "w", os.O_RDWR | os.O_TRUNC))  # a nameless file in that folder
    audit("open", (1, "w", os.O_WRONLY | os.O_TRUNC))
    for event, arguments in [
        ("open", (b"run/model.pt", "w", os.O_WRONLY | os.O_TRUNC)),
        ("os.remove", ("run/model.pt", -1)),
        ("os.rename", ("new", "run/model.pt", -1, -1)),
        ("os.rename", ("run", "old", -1, -1)),
        ("shutil.rmtree", (Path("run"), None)),
    ]:
        with pytest.raises(Stopped):
            audit(event, arguments)


@pytest.mark.parametrize("module", [*_SAVERS, *_WRITERS, "accelerate.utils.deepspeed"])
def test_what_a_rank_patches_exists(module):
    """A guard passes over a name that it does not find. Reading the source spares the imports."""
    top, *rest = module.split(".")
    source = Path(find_spec(top).origin).parent.joinpath(*rest).with_suffix(".py").read_text()
    writer = _WRITERS.get(module, ["HfDeepSpeedConfig.set_stage_and_offload"])[0]
    for path in _SAVERS.get(module, writer).split():
        owner, _, name = path.rpartition(".")
        assert re.search(rf"(?m)^ *(def {name}\(|{name} = |{name},$)", source), path
        assert not owner or re.search(rf"(?m)^class {owner}\b", source), path


def test_an_action_follows_the_import_and_comes_before_the_importers_use(tmp_path, monkeypatch):
    (tmp_path / "tuned_late.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [imports := AfterImport(), *sys.meta_path])
    imports.add("tuned_late", lambda module: setattr(module, "value", module.value + 1))
    assert "tuned_late" not in sys.modules
    from tuned_late import value

    del sys.modules["tuned_late"]
    assert value == 2

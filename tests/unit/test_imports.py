"""The package imports its names at first use, and the command needs no torch for its help."""

import ast
import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import zeroimpl
from zeroimpl.checkpoint.contents import CheckpointError
from zeroimpl.cli import main, tune_nvme

EVERY_HELP = """
import argparse, sys, zeroimpl.cli

def helps(parser):
    yield parser.format_help()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from helps(subparser)

assert len(list(helps(zeroimpl.cli._parser()))) > 1
assert "ZeroEngine" in dir(zeroimpl)
assert issubclass(zeroimpl.ConfigError, ValueError)
try:
    zeroimpl.cli.main(["--help"])
finally:
    assert "torch" not in sys.modules, "import torch inside the verb's run()"
"""
WHAT_IS_IMPORTED = """
import sys, torch

def added():
    new = set(sys.modules) - known
    known.update(new)
    return {name for name in new if name.partition(".")[0] not in sys.stdlib_module_names}

known = set(sys.modules)
import zeroimpl
assert (names := added()) == {"zeroimpl"}, names
zeroimpl.ZeroEngine, zeroimpl.initialize, zeroimpl.zero.Init, zeroimpl.checkpointing
print(*added())
"""
SLOW_TO_IMPORT = {
    *("accelerate", "safetensors", "sympy", "tensorboard", "transformers", "wandb", "yaml"),
    *("matplotlib", "ruamel"),
    *("torch._dynamo", "torch._inductor", "torch.distributed.checkpoint"),
    *("torch.distributed.elastic", "torch.distributed.tensor", "torch.utils.cpp_extension"),
}


def test_the_package_imports_nothing_and_the_engine_nothing_slow():
    result = subprocess.run(
        [sys.executable, "-c", WHAT_IS_IMPORTED], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    imported = set(result.stdout.split())
    assert "zeroimpl.engine.engine" in imported
    assert not imported & SLOW_TO_IMPORT


def test_no_help_imports_torch():
    result = subprocess.run(
        [sys.executable, "-c", EVERY_HELP], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert "tune-nvme" in result.stdout


def test_type_checkers_see_the_names_that_programs_get():
    tree = ast.parse(Path(zeroimpl.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If)).body
    homes = {
        alias.name: node.module
        for node in block
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    assert set(homes) == set(zeroimpl.__all__) == {n for n in dir(zeroimpl) if n[0] != "_"}
    for name, home in homes.items():
        value = getattr(zeroimpl, name)
        assert value is getattr(importlib.import_module(home), name)
        if callable(value):
            assert pickle.loads(pickle.dumps(value)) is value


@pytest.mark.parametrize("name", ["ZeroEngin", "__wrapped__", "no.such", ""])
def test_an_unknown_name_is_an_attribute_error(name):
    assert not hasattr(zeroimpl, name)


@pytest.mark.parametrize("error", [zeroimpl.ConfigError, CheckpointError, OSError])
def test_a_users_mistake_is_one_line(error, monkeypatch, capsys):
    def run(options):
        raise error("the cause")

    monkeypatch.setattr(tune_nvme, "run", run)
    assert main(["tune-nvme", "."]) == 1
    assert capsys.readouterr().err == "zeroimpl tune-nvme: the cause\n"


def test_a_verb_gives_the_exit_status_and_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(tune_nvme, "run", lambda options: 3)
    assert main(["tune-nvme", "."]) == 3
    monkeypatch.setattr(tune_nvme, "run", lambda options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["tune-nvme", "."])

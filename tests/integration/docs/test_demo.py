"""`make demo` chooses its torch, and trains from scratch when no model hub is in reach."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT

pytest.importorskip("transformers")


def make_demo(*words, folder=ROOT, **variables):
    outer = ("MAKEFLAGS", "MFLAGS", "TORCH", "VENV", "PYTHON", "ARGS")
    inherited = {name: value for name, value in os.environ.items() if name not in outer}
    done = subprocess.run(
        ["make", "demo", *words],
        cwd=folder,
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize(
    ("words", "wheels", "expected"),
    [
        ([f"PYTHON={sys.executable}"], True, "--no-index"),
        ([f"PYTHON={sys.executable}"], False, "transformers>=5"),
        ([f"PYTHON={sys.executable}", "TORCH=2.12.0"], True, "torch==2.12.0"),
        (["PYTHON=false"], True, "torch=="),
    ],
    ids=["offline", "online", "another torch", "no torch"],
)
def test_the_machine_s_torch_is_used_if_it_has_one(tmp_path, words, wheels, expected):
    for name in ("Makefile", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    if wheels:
        (tmp_path / ".wheels").mkdir()
    commands = make_demo("--dry-run", *words, folder=tmp_path).stdout
    assert expected in commands
    assert ("torch==" in commands) == ("torch==" in expected)


def test_demo_without_a_hub_lowers_held_out_loss(tmp_path: Path) -> None:
    no_hub = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    options = f"ARGS=--steps 5 --offload nvme --nvme-path {tmp_path}"
    demo = make_demo(f"GPU_PYTHON={sys.executable}", options, **no_hub)

    assert "Ranks: 2 on the CPU, over gloo" in demo.stdout
    assert demo.stdout.count("from scratch") == 1
    before, after = map(float, re.findall(r"held-out loss (\d+\.\d+)", demo.stdout))
    assert after < before
    assert "tokens/s" in demo.stdout
    on_disk = re.findall(r"Rank (\d): (\d+) MiB of model state \((\d+) MiB on disk", demo.stdout)
    assert [rank for rank, state, disk in on_disk if int(disk) > 0.9 * int(state)] == ["0", "1"]

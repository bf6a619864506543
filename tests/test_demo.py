"""The demo trains from scratch when no model hub is in reach."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

DEMO = Path(__file__).resolve().parent.parent / "examples" / "finetune.py"


def test_demo_without_a_hub_lowers_held_out_loss(tmp_path: Path) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    no_hub = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    options = ["--steps", "5", "--offload", "nvme", "--nvme-path", str(tmp_path)]
    demo = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", str(DEMO), *options],
        env=os.environ | no_hub,
        capture_output=True,
        text=True,
        timeout=600,
    )

    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert demo.stdout.count("from scratch") == 1
    before, after = map(float, re.findall(r"held-out loss (\d+\.\d+)", demo.stdout))
    assert after < before
    assert "tokens/s" in demo.stdout
    on_disk = re.findall(r"Rank (\d): (\d+) MiB of model state \((\d+) MiB on disk", demo.stdout)
    assert [rank for rank, state, disk in on_disk if int(disk) > 0.9 * int(state)] == ["0", "1"]

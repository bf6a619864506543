"""A script under torchrun finds its GPU, makes its own NCCL group, and exits in good order."""

import subprocess
import sys

import pytest
import torch
from layouts import ON_A_CARD

SCRIPT = """
import sys, torch, zeroimpl

config = {
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
    "optimizer": {"type": "AdamW"},
    "zeroimpl": {"collectives": "stock", "timeout": 30},
}
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
engine = zeroimpl.ZeroEngine(model, config)
engine.backward(engine(torch.ones(8, device=engine.device)).sum())
engine.step()
print(f"trained on {engine.device} over {torch.distributed.get_backend()}", flush=True)
if sys.argv[1] == "raises":
    raise KeyError("the script's own")
"""


@pytest.mark.skipif(not ON_A_CARD, reason="the simulated device does not reach other processes")
@pytest.mark.parametrize("ending", ["returns", "raises"])
def test_a_script_under_torchrun(ending, tmp_path, seconds):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    gpus = torch.cuda.device_count()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*torchrun, "--local-addr", "127.0.0.1", f"--nproc-per-node={gpus}", script, ending]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=seconds)
        finally:
            job.terminate()  # torchrun then stops its ranks, as it could not if it were killed

    if ending == "returns":
        assert job.returncode == 0, output
        assert all(f"trained on cuda:{index} over nccl" in output for index in range(gpus)), output
    else:
        assert job.returncode == 1 and "the script's own" in output, output
        assert "SIGABRT" not in output and "SIGSEGV" not in output, output

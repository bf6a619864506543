"""A job for torchrun, whose rank 1 is killed in the sixth step of its first attempt."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from oracle import config
from resuming import Run

STEPS = 8


def settings():
    return config(3, "bf16", checkpoint={"async_save": True, "keep_last": 1})


def main(folder):
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    this = Run(settings(), seed=attempt)
    engine = this.engine
    engine.load_checkpoint(folder)
    resumed_at = engine.global_steps
    while engine.global_steps < STEPS:
        if (attempt, dist.get_rank(), engine.global_steps) == (0, 1, 5):
            this.model.last.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGKILL))
        this.train(1)
        if engine.global_steps % 2 == 0:
            engine.save_checkpoint(folder)
    state = this.state()
    if dist.get_rank() == 0:
        torch.save((resumed_at, state), folder / "end.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

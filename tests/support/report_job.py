"""Real traces for the report's tests, with what the engine's own counters say of the same steps."""

import copy
import time
from collections import OrderedDict

import torch
import torch.distributed as dist
from ranks import run
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeroimpl

STEPS = 2
WIDTH = 37
NAMES = [f"block{n}" for n in range(4)]


class Block(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        self.recomputes = recomputes

    def forward(self, x):
        return x + self.down(self.up(x).tanh())

    def __call__(self, x):
        call = super().__call__
        return checkpoint(call, x, use_reentrant=False) if self.recomputes else call(x)


def record(path, config, ranks=2, **options):
    """Return each rank's counts for one traced step."""
    return run(ranks, _record, path=path, config=config, **options)


def _record(path, config, names=NAMES, recomputes=False, trains=True, sleeps=0, steps=STEPS):
    model = nn.Sequential(OrderedDict((name, Block(recomputes)) for name in names))
    engine = zeroimpl.ZeroEngine(model, {"optimizer": {"type": "AdamW"}} | config)

    def step():
        time.sleep(sleeps * (dist.get_rank() == 1))
        for _ in range(config.get("gradient_accumulation_steps", 1)):
            with torch.set_grad_enabled(trains):
                loss = engine(torch.randn(5 + dist.get_rank(), WIDTH)).square().mean()
            if trains:
                engine.backward(loss)
                engine.step()

    step()
    step()
    with engine.trace(path):
        before = copy.deepcopy(engine.stats())
        for _ in range(steps):
            step()
        after = copy.deepcopy(engine.stats())
    totals = {
        "gather-bytes": after.gather_bytes - before.gather_bytes,
        "reduce-bytes": after.reduce_bytes - before.reduce_bytes,
        "read-bytes": after.disk_read_bytes - before.disk_read_bytes,
        "write-bytes": after.disk_written_bytes - before.disk_written_bytes,
        "gather-count": (after.gathers - before.gathers).total(),
        "reduce-count": (after.reductions - before.reductions).total(),
    }
    memory = engine.memory()
    held = {kind: getattr(memory, kind) for kind in ("weights", "gradients", "optimizer")}
    return {key: total / steps for key, total in totals.items()} | held | {"disk": memory.on_disk}

"""A run whose every weight and moment says how many steps it has taken."""

import torch
from oracle import config
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state


class Counter(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self):
        self.calls += 1
        return self.weight.sum()


def build(stage=3, size=1001, process_group=None, **checkpoint):
    """With a gradient of one and no friction, the momentum after n steps is n."""
    optimizer = torch.optim.SGD((model := Counter(size)).parameters(), lr=1, momentum=1)
    return ZeroEngine(
        model,
        config(stage, checkpoint=checkpoint),
        optimizer=optimizer,
        process_group=process_group,
    )


def count(engine, steps=1):
    for _ in range(steps):
        engine.backward(engine())
        engine.step()
    return engine


def counted(engine):
    """Return the steps, after checking that all of the state is of that one step."""
    steps, model = engine.global_steps, engine.module
    assert model.calls == steps
    assert safe_get_full_fp32_param(model.weight).eq(-steps * (steps + 1) // 2).all()
    assert (
        not steps or safe_get_full_optimizer_state(model.weight, "momentum_buffer").eq(steps).all()
    )
    return steps

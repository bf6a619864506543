"""An engine with a compressed optimizer, beside the reference implementation."""

import copy
import math

import onebit_reference
import pytest
import torch
import torch.distributed as dist
from models import Block
from oracle import close, config, seeded
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.utils import safe_get_full_fp32_param

# With a beta of 0.8, some momentum would be zero but for rounding, and its sign a matter of luck.
COMMON = {"lr": 0.01, "betas": (0.83, 0.9), "eps": 1e-6, "weight_decay": 0.1}

OPTIONS = {
    "OneBitAdam": {"freeze_step": 3},
    # Steps 1, 2 and 4 are exact. Exchanges end steps 3, 5, 6, 7, 9, 12, 15, ...
    "ZeroOneAdam": {
        "var_freeze_step": 5,
        "var_update_scaler": 2,
        "local_step_scaler": 2,
        "local_step_clipper": 3,
    },
    "OneBitLamb": {
        "freeze_step": 3,
        "coeff_beta": 0.6,
        "max_coeff": 3.0,
        "min_coeff": 0.4,
        "factor_max": 1.25,
        "factor_min": 0.9,
        "factor_threshold": 0.08,
    },
}


def settings_for(name, precision="fp32", stage=0, params=None, **top):
    block = {"type": name, "params": COMMON | OPTIONS.get(name, {}) | (params or {})}
    return config(stage, precision, optimizer=block, **top)


class Branching(nn.Module):
    """Has rows that never get a gradient or only late, and layers that not every step uses."""

    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(19, 13), Block()
        self.on_rank_1, self.late, self.never = (nn.Linear(13, 13) for _ in range(3))
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.double()

    def forward(self, rank, step):
        text = torch.randint(7 if step < 10 else 11, (9,), generator=seeded(rank, step))
        x = self.block(self.embed(text)) * self.gain
        x = self.on_rank_1(x) if rank == 1 else x
        x = self.late(x) if step > 7 and step % 6 > 1 else x
        return (x - 1).square().mean()


class Pair:
    """An engine and the reference. The reference clips by the norm that the engine reports."""

    def __init__(self, model, settings):
        self.plain, self.rank, self.ranks = copy.deepcopy(model), dist.get_rank(), world()
        block, self.limit = settings["optimizer"], settings["gradient_clipping"] or math.inf
        kind = getattr(onebit_reference, block["type"])
        self.references = {
            name: kind(param.detach().double().flatten(), self.ranks, **block["params"])
            for name, param in model.named_parameters()
        }
        self.engine, self.micro_step = ZeroEngine(model, settings), 0

    def gradients(self, active=None):
        """Return each rank's gradients of the next step, for the parameters that any rank has."""
        grads, count = {}, self.engine.gradient_accumulation_steps()
        for rank in range(self.ranks) if active is None else active:
            for name, param in self.plain.named_parameters():
                param.data = self.references[name].weight(rank).view_as(param).to(param.dtype)
            self.plain.zero_grad()
            for micro in range(count):
                (self.plain(rank, self.micro_step + micro) / count).backward()
            for name, param in self.plain.named_parameters():
                if param.grad is not None:
                    grad = param.grad.double().flatten()
                    grads.setdefault(name, grad.new_zeros(self.ranks, len(grad)))[rank] = grad
        return grads

    def run(self, before_step=lambda: None, factor=1):
        for _ in range(self.engine.gradient_accumulation_steps()):
            self.engine.backward(self.engine(self.rank, self.micro_step) * factor)
            before_step()
            self.engine.step()
            self.micro_step += 1

    def follow(self, grads, lr, clip=1):
        for name, each in grads.items():
            self.references[name].step(list(each * clip), lr)

    def train(self, steps):
        for _ in range(steps):
            lr = self.engine.optimizer.param_groups[0]["lr"] = 0.02 / (1 + self.micro_step % 3)
            grads = self.gradients()
            self.run()
            norm = self.engine.get_global_grad_norm()
            true = torch.cat([each.mean(0) for each in grads.values()]).norm()
            assert norm == pytest.approx(true.item(), rel=0.1)
            self.follow(grads, lr, min(1, self.limit / (norm + 1e-6)))
            self.check()
        return self

    def check(self):
        for name, param in self.engine.module.named_parameters():
            master = safe_get_full_fp32_param(param)
            close(master.cpu().flatten(), self.references[name].weight(self.rank), 1e-5, name)
            assert torch.equal(param.cpu(), master.to(param.dtype).cpu())


def world():
    return dist.get_world_size()

"""The oracle: plain PyTorch in one process, given every rank's data."""

import copy
import math
import os

import torch
import torch.distributed as dist
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.utils import safe_get_full_fp32_param, safe_get_full_grad

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
DEVICE = torch.device("cuda" if os.environ.get("ZEROIMPL_TEST_DEVICE") == "cuda" else "cpu")


def config(stage, precision="fp32", *, zero=None, own=None, **top):
    """A config under which stage 3 really releases even a tiny model's parameters."""
    settings = {
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "param_persistence_threshold": 0, **(zero or {})},
        "zeroimpl": {"timeout": 60, "min_unit_size": 0, **(own or {})},
    }
    if precision == "bf16":
        settings["bf16"] = {"enabled": True}
    if precision == "fp16":
        settings["fp16"] = {"enabled": True, "initial_scale_power": 8}
    return {**settings, **top}


def seeded(*key):
    """A generator of its own for each rank, step and micro-batch."""
    return torch.Generator().manual_seed(hash(key) % 2**31)


def batch(rank, step, *shape):
    return torch.randn(*shape, generator=seeded(rank, step)).to(DEVICE)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(params):
    # A large eps, or Adam would blow up the rounding noise in a gradient that is really zero.
    return torch.optim.AdamW(params, lr=0.01, eps=1e-2, weight_decay=0.1)


def close(actual, expected, tolerance=1e-4, what="", floor=1e-3):
    """Compare relative to the largest element, so that a wrong scale always shows."""
    assert actual.shape == expected.shape, what
    if expected.numel():
        error = (actual - expected.to(actual)).abs().max().item()
        limit = tolerance * max(expected.abs().max().item(), floor)
        assert error <= limit, f"{what}: off by {error:.3g}, where {limit:.3g} is allowed"


def assert_released(engine, but=0):
    """No unit that can be released is in memory, apart from so many elements."""
    assert engine.stats().live_parameters <= but


class Plain:
    """What N ranks must amount to. 16-bit parameters get fp32 masters, as is usual."""

    def __init__(self, model, optimizer=sgd, dtype=None, clipping=0, loss_scale=1):
        self.model = copy.deepcopy(model).to(DEVICE)
        self.params = dict(self.model.named_parameters())
        for param in self.params.values():
            if dtype and param.is_floating_point():
                param.data = param.data.to(dtype)
        self.masters = {
            name: nn.Parameter(p.detach().float(), p.requires_grad) if p.itemsize == 2 else p
            for name, p in self.params.items()
        }
        self.optimizer = optimizer(list(self.masters.values()))
        self.clipping, self.loss_scale = clipping, loss_scale
        self.grads = {}

    def backward(self, loss, share, backward=torch.Tensor.backward):
        """Add `share` times the gradient of one rank's loss."""
        backward(loss.float() * self.loss_scale if self.loss_scale != 1 else loss)
        for name, param in self.params.items():
            if param.grad is not None:
                grad = param.grad.detach().to_dense().to(self.masters[name].dtype)
                self.grads[name] = self.grads.get(name, 0) + grad * (share / self.loss_scale)
                param.grad = None

    def step(self):
        for name, grad in self.grads.items():
            self.masters[name].grad = grad
        norm = nn.utils.clip_grad_norm_(self.masters.values(), self.clipping or math.inf)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.grads = {}
        with torch.no_grad():
            for name, master in self.masters.items():
                if master is not self.params[name]:
                    self.params[name].copy_(master)
        return norm.item()


class Twins:
    """An engine and its oracle, trained side by side and compared at every step.

    A loss function is `loss(model, rank, micro_step)`. It gets the engine or the plain model.
    """

    def __init__(self, model, settings, optimizer=sgd, tolerance=None):
        dtype = next((DTYPES[k] for k in ("bf16", "fp16") if k in settings), None)
        scale = 2 ** settings["fp16"]["initial_scale_power"] if "fp16" in settings else 1
        self.plain = Plain(model, optimizer, dtype, settings.get("gradient_clipping", 1), scale)
        self.engine = ZeroEngine(model, settings, optimizer=optimizer)
        self.model, self.rank, self.ranks = model, dist.get_rank(), dist.get_world_size()
        self.tolerance = tolerance or {None: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}[dtype]
        self.start = {name: p.detach().clone() for name, p in self.plain.masters.items()}
        self.micro_step = 0

    def train(self, loss, steps=3, **checks):
        accumulation = self.engine.gradient_accumulation_steps()
        for _ in range(steps):
            for micro in range(accumulation):
                self.engine.backward(loss(self.engine, self.rank, self.micro_step))
                self.plain_backward(loss, 1 / accumulation)
                if micro < accumulation - 1:
                    self.engine.step()
            self.step(**checks)
        return self

    def plain_backward(self, loss, share=1):
        for rank in range(self.ranks):
            self.plain.backward(loss(self.plain.model, rank, self.micro_step), share / self.ranks)
        self.micro_step += 1

    def step(self, check_gradients=True, check_weights=True):
        if check_gradients:
            self.check_gradients()
        self.engine.step()
        norm = self.plain.step()
        assert self.engine.was_step_applied()
        assert math.isclose(self.engine.get_global_grad_norm(), norm, rel_tol=self.tolerance)
        assert_released(self.engine)
        if check_weights:
            self.check_weights()

    def check_gradients(self):
        floor = max([g.abs().max().item() for g in self.plain.grads.values() if g.numel()] + [1e-3])
        for name, param in self.model.named_parameters():
            if not param.numel():
                continue
            grad, expected = safe_get_full_grad(param), self.plain.grads.get(name)
            assert (grad is None) == (expected is None), f"the gradient of {name} is {grad}"
            if grad is not None:
                close(grad, expected, self.tolerance, f"the gradient of {name}", floor / 10)

    def check_weights(self):
        """Compare how far the masters have moved, and the weights with the masters."""
        weights = dict(self.engine.named_full_parameters())
        masters = self.plain.masters
        moves = {n: p.detach() - self.start.get(n, 0) for n, p in masters.items() if p.numel()}
        floor = max([move.abs().max().item() for move in moves.values()] + [0.1])
        for name, param in self.model.named_parameters():
            master = safe_get_full_fp32_param(param).to(DEVICE)
            assert torch.equal(weights[name].to(DEVICE), master.to(param.dtype)), name
            assert param.dtype == self.plain.params[name].dtype, name
            if param.numel():
                close(
                    master - self.start.get(name, 0), moves[name], self.tolerance, name, floor / 10
                )

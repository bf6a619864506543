"""A run that has every kind of state, and all of that state as whole tensors."""

import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from models import VOCABULARY, WIDTH, Block
from oracle import adamw, seeded
from torch import nn

import zeroimpl
from zeroimpl.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state


class Noisy(nn.Module):
    """Draws from all generators. It has tied, frozen, unused and 0-d weights, and buffers.

    The checkpoints in formats/ are of this model, so its tensors must stay as they are.
    """

    def __init__(self):
        super().__init__()
        self.first = Block()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = Block().requires_grad_(False)
        self.unused = nn.Linear(3, 5)
        self.last = Block()
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, text):
        x = F.dropout(self.first(self.embed(text[:, :-1])), 0.3, self.training)
        self.mean.lerp_(x.detach().float().mean((0, 1)), 0.5)
        self.calls += 1
        noise = 1 + (random.random() + np.random.rand()) / 10
        x = self.last(self.frozen(x - self.mean.to(x.dtype))) * self.gain * noise
        return F.cross_entropy(self.head(x).float().flatten(0, 1), text[:, 1:].flatten())


def two_groups(params):
    params = list(params)
    vectors = {"params": [p for p in params if p.dim() < 2], "weight_decay": 0.0, "lr": 0.02}
    return adamw([{"params": [p for p in params if p.dim() > 1]}, vectors])


class Run:
    """Another `seed` gives other weights and other random numbers, but the same data."""

    def __init__(self, settings, seed=0, optimizer=two_groups, model=Noisy, samples=22):
        torch.manual_seed(seed)
        self.model = model()
        self.engine, _, self.loader, _ = zeroimpl.initialize(
            model=self.model,
            config={"train_micro_batch_size_per_gpu": 2, **settings},
            optimizer=optimizer,
            lr_scheduler=lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.8),
            training_data=torch.randint(VOCABULARY, (samples, 6), generator=seeded(7)),
        )
        self._batches = zeroimpl.RepeatingLoader(self.loader)
        for seed_generator in (torch.manual_seed, random.seed, np.random.seed):
            seed_generator(100 * seed + dist.get_rank())

    def train(self, micro_steps, **backward):
        losses = []
        for _ in range(micro_steps):
            losses.append(self.engine(next(self._batches).to(self.engine.device)))
            self.engine.backward(losses[-1], **backward)
            self.engine.step()
        return [loss.item() for loss in losses]

    def state(self, keys=("exp_avg", "exp_avg_sq")):
        """All that does not depend on the number of ranks."""
        engine = self.engine
        state = {f"weight {n}": p.cpu() for n, p in engine.named_full_parameters()}
        for name, param in self.model.named_parameters():
            state[f"master {name}"] = safe_get_full_fp32_param(param).cpu()
            if param.requires_grad and "unused" not in name:
                for key in keys if engine.global_steps > engine.skipped_steps else ():
                    state[f"{key} {name}"] = safe_get_full_optimizer_state(param, key).cpu()
        state["steps"] = engine.global_steps, engine.micro_steps, engine.skipped_steps
        state["samples"], state["rates"] = engine.global_samples, engine.get_lr()
        state["scheduler"] = engine.lr_scheduler.state_dict()
        state["loss scale"] = engine.optimizer.state_dict()["loss_scale"]
        return state

    def own_state(self):
        """What each rank has of its own."""
        state = {name: buffer.cpu().clone() for name, buffer in self.model.named_buffers()}
        return state | {"random": torch.get_rng_state(), "position": self.loader.position}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if torch.is_tensor(value):
            assert actual[key].dtype == value.dtype and torch.equal(actual[key], value), key
        else:
            assert actual[key] == value, key

"""The model, data and configs of the runs in checkpoints.tar.xz."""

import argparse
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

ARCHIVE = Path(__file__).with_name("checkpoints.tar.xz")
BATCH, WORDS = 12, 11
STEPS_AFTER = 6
OVERFLOWS = (1, 2, 6)  # the steps of a float16 run whose loss is made infinite

BF16 = {"bf16": {"enabled": True}}
# The scale doubles on the last step only: DeepSpeed divides that step's gradients by the new one.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3}}
UNSCALED = {"fp16": {"enabled": True, "loss_scale": 1}}
ADAM = {"lr": 0.02, "betas": [0.8, 0.95], "weight_decay": 0.1}
TORCH_ADAM = {"optimizer": {"type": "AdamW", "params": {**ADAM, "torch_adam": True}}}
SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}}
ADAGRAD = {"optimizer": {"type": "Adagrad", "params": {"lr": 0.05}}}
UNCLIPPED = {"gradient_clipping": 0.0}  # at stage 0 in fp32, DeepSpeed cannot clip a scalar
HOST = {"offload_optimizer": {"device": "cpu"}}
NVME = {"offload_optimizer": {"device": "nvme", "nvme_path": "swap"}}


@dataclass
class Case:
    stage: int
    ranks: int
    top: dict = field(default_factory=dict)  # keys of the config
    zero: dict = field(default_factory=dict)  # keys of zero_optimization
    steps: int = 5  # before the save
    exclude_frozen: bool = False
    universal: bool = False
    rows: int = 3  # DeepSpeed swaps a sub-group only from 1 MiB a rank

    @property
    def dtype(self):
        half = torch.float16 if "fp16" in self.top else torch.float32
        return torch.bfloat16 if "bf16" in self.top else half

    def config(self):
        """What both engines are told."""
        warmup = {"total_num_steps": 20, "warmup_num_steps": 3, "warmup_max_lr": [0.02, 0.01]}
        return {
            "train_batch_size": BATCH,
            "gradient_clipping": 1.0,
            "optimizer": {"type": "AdamW", "params": dict(ADAM)},
            "scheduler": {"type": "WarmupDecayLR", "params": warmup},
            **{k: v for k, v in self.top.items() if k != "checkpoint"},
        }


CASES = {
    "0-fp32": Case(0, 2, UNCLIPPED),
    "0-fp32-sgd": Case(0, 2, UNCLIPPED | SGD, exclude_frozen=True),
    "0-bf16": Case(0, 2, BF16 | TORCH_ADAM),
    "0-fp16": Case(0, 2, FP16),
    "0-fp16-unscaled": Case(0, 2, UNSCALED),
    "1-fp32": Case(1, 3, zero={"parameter_alignment": True}),
    "1-bf16": Case(1, 2, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "1-fp32-elastic": Case(1, 2, TORCH_ADAM, {"elastic_checkpoint": True}),
    "2-fp32": Case(2, 3, TORCH_ADAM),
    "2-fp32-round-robin": Case(2, 3, TORCH_ADAM, {"round_robin_gradients": True}),
    "2-bf16-host": Case(2, 2, BF16, HOST, exclude_frozen=True),
    "2-fp16": Case(2, 2, FP16),
    "2-fp32-adagrad": Case(2, 2, ADAGRAD, HOST),
    "2-fp32-unzipped": Case(2, 2, {"checkpoint": {"checkpoint_serialization": False}}),
    "2-fp32-untrained": Case(2, 2, steps=0),
    "3-fp32": Case(3, 3, zero={"sub_group_size": 20}),
    "3-bf16": Case(3, 2, BF16, exclude_frozen=True),
    "3-fp16-host": Case(3, 2, FP16, HOST | {"offload_param": {"device": "cpu"}}),
    "3-fp32-nvme": Case(3, 2, zero=NVME, rows=110_001),
    "universal-2-fp32": Case(2, 3, universal=True),
    "universal-2-fp16": Case(2, 2, FP16 | TORCH_ADAM, universal=True),
    "universal-3-fp32": Case(3, 3, zero={"sub_group_size": 20}, universal=True),
}


def unpack(folder):
    """Each case gets a checkpoint directory of its name."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


class Model(nn.Module):
    """Odd sizes, a tie, a frozen twin of a trained layer, a scalar, and buffers of three kinds."""

    def __init__(self, case, seed):
        super().__init__()
        torch.manual_seed(seed)
        # ds_to_universal fails on a scalar.
        self.gain = nn.Parameter(torch.tensor([0.5] if case.universal else 0.5))
        self.words = nn.Embedding(WORDS, 5)
        self.places = nn.Embedding.from_pretrained(torch.zeros(case.rows, 5), freeze=False)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.head = nn.Linear(5, WORDS)
        self.head.weight = self.words.weight
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("transposed", torch.randn(5, 3).t())
        self.register_buffer("unsaved", torch.ones(5), persistent=False)

    def forward(self, words):
        self.calls += 1
        x = self.words(words) + self.places(torch.arange(3))
        x = x + (self.transposed * self.unsaved / self.calls).to(x.dtype)
        x = x + self.second(self.first(self.frozen(x).tanh()).tanh())
        return self.head(x) * self.gain


def groups(model):
    """The second group has no weight decay, and is not in the model's order."""
    params = list(model.parameters())
    return [
        {"params": [p for p in params if p.dim() > 1]},
        {"params": [p for p in reversed(params) if p.dim() <= 1], "weight_decay": 0.0},
    ]


def train(engine, case, steps):
    """Return each step's loss over the whole batch, whatever the number of ranks."""
    losses = []
    for step in steps:
        batch = torch.from_numpy(np.random.RandomState(step).randint(WORDS, size=(BATCH, 3)))
        words = batch.chunk(dist.get_world_size())[dist.get_rank()]
        logits = engine(words).float().flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, (words.flatten() * 3 + 1) % WORDS)
        overflows = case.dtype == torch.float16 and step in OVERFLOWS
        engine.backward(loss * torch.inf if overflows else loss)
        engine.step()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / dist.get_world_size())
    return losses


def client_state():
    return {
        "epoch": 3,
        "seen": {"ids": {1, 2}, "shape": (2, 3), "raw": b"\x00\xff"},
        "best": torch.arange(12.0).view(3, 4)[:, 1],
        "arguments": argparse.Namespace(rate=np.float32(0.5), order=np.arange(6).reshape(2, 3).T),
    }

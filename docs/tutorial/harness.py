"""Runs a chapter's trainer and zeroimpl's engine, checks both against PyTorch, and compares them.

A trainer has `backward(loss)`, `step()` and `units`, one for each block. A unit's `shard` and
`shard_grads` are the flat weights that this rank updates, and their gradients.
"""

import os
import tempfile

import torch
import torch.distributed as dist
import toy
from meter import Meter
from tabulate import tabulate

from zeroimpl import testing

STEPS = 3
LABELS = {
    "held": "bytes held after backward",
    "peak": "bytes held at the peak",
    "on_disk": "bytes in files",
    "sent": "bytes sent",
    "collectives": "collectives",
    "ahead": "gathers launched ahead",
}


def compare(trainer, settings, **formulas):
    """`settings` is the engine's `zero_optimization`. `formulas` predicts rows of `LABELS`."""
    naive, engine = testing.run(both, toy.N, trainer, settings)[0]
    print(f"On {toy.N} ranks, gradients and weights equal plain PyTorch's. One step on rank 0:")
    print(table({**formulas, "peak": None}, naive, engine))
    for key, predicted in formulas.items():
        if abs(naive[key] - predicted) > predicted / 100:
            raise SystemExit(f"The formula is off by more than 1%: {LABELS[key]}.")


def table(formulas, naive, engine):
    rows = [
        [label, formulas[key] and round(formulas[key]), naive[key], engine.get(key)]
        for key, label in LABELS.items()
        if key in formulas
    ]
    return tabulate(rows, ["", "formula", "naive", "zeroimpl"], intfmt=",", missingval="-")


def both(trainer, settings, loss=toy.loss):
    figures, mistakes = train_naive(trainer, loss)
    if mistakes:
        raise AssertionError(mistakes[0])
    return figures, train_engine(settings, loss)


def optimizer(params):
    return torch.optim.Adam(params, toy.LR, (toy.BETA1, toy.BETA2), toy.EPS)


def train_naive(make_trainer, loss):
    """Return the last step's figures, and each difference from PyTorch.

    It does not raise at a difference, since the other ranks would wait for this one.
    """
    rank, meter, mistakes = dist.get_rank(), Meter(), []
    plain = testing.Plain(toy.Model(seed=0), optimizer)
    start = _flat(plain, plain.params)
    with meter:
        model = toy.Model(seed=rank)  # so a trainer that forgets to broadcast fails
        trainer = make_trainer(model)
    for step in range(STEPS):
        for peer in range(toy.N):
            plain.backward(loss(plain.model, peer, step), share=1 / toy.N)
        meter.reset()
        with meter:
            trainer.backward(loss(model, rank, step))
        held = meter.held()
        grads = [unit.shard_grads for unit in trainer.units]
        mistakes += _differences(f"step {step}: the gradients", grads, _flat(plain, plain.grads))
        with meter:
            trainer.step()
        plain.step()
        # Weights move so little in a step that only the distance moved tells right from wrong.
        moved = [u.shard - _mine(s, u.shard) for u, s in zip(trainer.units, start, strict=True)]
        expected = [now - s for now, s in zip(_flat(plain, plain.params), start, strict=True)]
        mistakes += _differences(f"step {step}: the weights", moved, expected)
    files = [unit.file for unit in trainer.units if hasattr(unit, "file")]
    figures = {key: getattr(meter, key) for key in ("peak", "sent", "collectives", "ahead")}
    on_disk = sum(os.fstat(file.fileno()).st_size for file in files)
    return {**figures, "held": held, "on_disk": on_disk}, mistakes


def train_engine(settings, loss):
    """Return the counters of a step that follows the learnt schedule."""
    with tempfile.TemporaryDirectory() as folder:
        twins = testing.Twins(toy.Model(), config(settings, folder), optimizer, tolerance=1e-3)
        engine = twins.train(loss, STEPS - 1).engine
        before = engine.stats()
        twins.train(loss, 1, check_gradients=False, check_weights=False)  # checks would gather
        after, memory = engine.stats(), engine.memory()
        twins.check_weights()
        engine.destroy()
    counts = [(s.gathers + s.reductions).total() for s in (before, after)]
    return {
        "held": memory.model_state - memory.on_disk,
        "on_disk": memory.on_disk,
        "sent": after.gather_bytes + after.reduce_bytes - before.gather_bytes - before.reduce_bytes,
        "collectives": counts[1] - counts[0],
        "ahead": after.prefetch_hits - before.prefetch_hits,
    }


def config(settings, folder):
    """An engine's config, with any swap file in `folder`."""
    if offload := settings.get("offload_optimizer"):
        settings = {**settings, "offload_optimizer": {**offload, "nvme_path": folder}}
    return {"zero_optimization": settings}


def _flat(plain, tensors):
    """Join tensors that go by the names of parameters, into one for each block."""
    blocks = (block.named_parameters(f"blocks.{n}") for n, block in enumerate(plain.model.blocks))
    return [torch.cat([tensors[name].detach().flatten() for name, _ in one]) for one in blocks]


def _mine(whole, shard):
    """The part of `whole` that a shard stands for, with zeros for padding."""
    padded = torch.nn.functional.pad(whole, (0, -len(whole) % toy.N))
    return padded if len(shard) == len(padded) else padded.chunk(toy.N)[dist.get_rank()]


def _differences(what, shards, wholes):
    for number, (shard, whole) in enumerate(zip(shards, wholes, strict=True)):
        try:
            testing.assert_close(shard, _mine(whole, shard), 1e-3, f"{what} of block {number}")
        except AssertionError as error:
            yield str(error)

"""Trace zeroimpl's engine at what each chapter builds, and draw the chapters' pictures.

The model is that of the chapters, but larger, so that a block takes long enough to see.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import harness
import toy
import toy_attention
import toy_mixture

import zeroimpl
from zeroimpl import cli, testing
from zeroimpl.sequence import DistributedAttention

WIDTH, HIDDEN, ROWS = 501, 2003, 128
WARM_UP = 3

# By name: the number of blocks, and `zero_optimization`. Timelines are easier to read with few.
RUNS = {
    "stage-0": (12, {"stage": 0}),
    "stage-1": (12, {"stage": 1}),
    "stage-2": (12, {"stage": 2}),
    "stage-3": (12, {"stage": 3, "prefetch_bucket_size": 0}),
    "no-prefetch": (6, {"stage": 3, "prefetch_bucket_size": 0}),
    "prefetch": (6, {"stage": 3}),
    "offload": (6, {"stage": 3, "offload_optimizer": {"device": "nvme"}}),
    "rank-0-skips": (6, {"stage": 3}),
    "experts": (3, {"stage": 0}),
    "sequences": (2, {"stage": 0}),
}
SKIPS = {"rank-0-skips": {0: 2}}
PICTURES = {
    "0_ddp": ("memory", ["stage-0"]),
    "1_optimizer": ("slices", ["stage-1"]),
    "2_gradients": ("memory", ["stage-1", "stage-2"]),
    "3_weights": ("memory", ["stage-2", "stage-3"]),
    "4_prefetch": ("timeline", ["no-prefetch", "prefetch"]),
    "5_offload": ("timeline", ["offload"]),
    "6_hangs": ("timeline", ["rank-0-skips"]),
    "7_experts": ("timeline", ["experts"]),
    "8_sequences": ("timeline", ["sequences"]),
}


def split_model():
    model = toy_attention.model(WIDTH + -WIDTH % toy_attention.HEADS)
    for block in model:
        block.split = DistributedAttention(block.attend, None)
        block.attend = partial(block.split, batch_dim_idx=0)
    return model


def loss_of_slice(model, rank, step, shape):
    width = model.module[0].out.in_features
    return toy_attention.loss(model, step, rank, toy.N, (4 * toy.N * shape[0], width))


def record(name, folder):
    blocks, settings = RUNS[name]
    model, config = toy.Model(0, blocks, WIDTH, HIDDEN), harness.config(settings, folder)
    loss = partial(toy.loss, skips=SKIPS.get(name))
    if name == "experts":
        model, loss = toy_mixture.model(WIDTH, HIDDEN), toy_mixture.loss
        config["expert_parallel"] = {"enabled": True, "autoep_size": toy.N}
    if name == "sequences":
        model, loss = split_model(), loss_of_slice
        config["sequence_parallel_size"] = toy.N
    engine = zeroimpl.ZeroEngine(model, config, optimizer=harness.optimizer)

    def train(step):
        engine.backward(loss(engine, engine.global_rank, step, shape=(ROWS, WIDTH)))
        engine.step()

    for step in range(WARM_UP):
        train(step)
    with engine.trace(f"{folder}/{name}.json"):
        train(WARM_UP)
    engine.destroy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write 0_ddp.svg and the others")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as traces:
        for name in RUNS:  # each on new processes, so that none inherits another's memory
            testing.run(record, toy.N, name, traces)
        for chapter, (kind, runs) in PICTURES.items():
            files = [f"{traces}/{name}.json" for name in runs]
            options = ["--picture", kind, "-o", f"{folder}/{chapter}.svg"]
            if status := cli.main(["report", *files, *options]):
                raise SystemExit(status)


if __name__ == "__main__":
    main()

"""A script that trains a little and then ends in the way that its argument names."""

import os
import signal
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist

import zeroimpl
from zeroimpl.compat.distributed import init_distributed
from zeroimpl.testing import share_gpus

CONFIG = {
    "zero_optimization": {
        "stage": 3,
        "param_persistence_threshold": 0,
        "offload_optimizer": {"device": "cpu"},
    },
    "optimizer": {"type": "AdamW"},
    "zeroimpl": {"collectives": "stock", "min_unit_size": 0},  # and the timeout of half an hour
}


def die(*hook_arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def read_back(module, args, output):
    output.sum().item()


def train(ending):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8)))
    engine = zeroimpl.ZeroEngine(model, CONFIG)
    is_last = engine.global_rank == engine.world_size - 1

    def step():
        engine.backward(engine(torch.ones(8, device=engine.device)).sum())
        engine.step()

    for _ in range(2):
        step()
    print(f"trained on {engine.device} over {dist.get_backend()}", flush=True)

    if ending == "raises" or (ending == "one exits" and is_last):
        raise KeyError("the script's own")
    if ending.startswith("one is killed") and is_last:  # Its peers launch gathers that never end.
        model[1].register_forward_hook(die)
    if ending == "one is killed while its peers wait for their GPUs":
        model[-3].register_forward_hook(read_back)  # with a prefetch in flight
    step()


def device(backend, ending):
    if backend == "simulated":
        from simulated import simulated

        return simulated()
    if backend == "gloo":
        init_distributed("gloo")
    elif int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count() and ending != "is refused":
        share_gpus()
    return nullcontext()


if __name__ == "__main__":
    backend, ending = sys.argv[1:]
    try:
        with device(backend, ending):
            train(ending)
    except KeyError:
        if ending == "one exits":  # as under Hydra or torch.multiprocessing.spawn
            sys.exit(1)
        raise

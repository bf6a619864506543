"""Plan one rank of a very large job on torch's fake process group, and time it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import zeroimpl
from benchmarks.harness import command, report

PER_NODE = 8


class Job(NamedTuple):
    """A Llama's shape, and the number of ranks that train it."""

    layers: int
    width: int
    hidden: int
    heads: int
    ranks: int


JOBS = {"70B": Job(80, 8192, 28672, 64, 512), "405B": Job(126, 16384, 53248, 128, 4096)}
SETTINGS = {
    "stage 3": {},
    "hybrid, 256 ranks a group": {"mics_shard_size": 256},
    "ZeRO++": {
        "zero_hpz_partition_size": PER_NODE,
        "zero_quantized_weights": True,
        "zero_quantized_gradients": True,
    },
}


def llama(job: Job) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=128256,
        num_hidden_layers=job.layers,
        hidden_size=job.width,
        intermediate_size=job.hidden,
        num_attention_heads=job.heads,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config)


@contextmanager
def fake_rank(rank: int, ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def row(name: str, setting: str) -> dict[str, str]:
    """Plan each rank of the first node, since they send different amounts out of it."""
    job, zero = JOBS[name], {"stage": 3, **SETTINGS[setting]}
    config = {"bf16": {"enabled": True}, "zero_optimization": zero}
    config["zeroimpl"] = {"ranks_per_node": PER_NODE}
    leaving_node, slowest = 0, 0.0
    for rank in range(PER_NODE):
        with fake_rank(rank, job.ranks):
            start = time.perf_counter()
            result = zeroimpl.forecast(llama(job), config)
            slowest = max(slowest, time.perf_counter() - start)
        leaving_node += result.internode_bytes
    state = result.weights + result.gradients + result.optimizer
    return {
        "Llama": f"{name} on {job.ranks}",
        "Setting": setting,
        "Time, with building the model (s)": f"{slowest:.1f}",
        "State (GB)": f"{state / 1e9:.2f}",
        "Sent a step (GB)": f"{(result.gather_bytes + result.reduce_bytes) / 1e9:.2f}",
        "Leaving a node (GB)": f"{leaving_node / 1e9:.2f}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = command.parser("planning", __doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="default: all")
    jobs = parser.parse_args(argv).jobs
    command.require(parser, ["transformers"])
    print(report.table(row(name, setting) for name in jobs for setting in SETTINGS))

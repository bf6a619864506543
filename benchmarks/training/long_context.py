"""How long a sequence one rank trains with tiled layers, and what they cost in time.

Every run has a Llama with a vocabulary of 128,000, activation checkpointing, and a fresh process.

On the CPU it compares zeroimpl with and without `zeroimpl.tiling`: the peak memory of a step at
one length and, tiled, at 8 times that; and the step's time, with both engines taking turns.

On a GPU it trains a 1.2B Llama at 256,000 tokens, and then looks for the longest sequence of
zeroimpl without tiling, of DeepSpeed with its own tiled MLP and loss, and of zeroimpl with tiling.
"""

import argparse
import time
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness import command, report
from benchmarks.harness.launch import Job, Rig, RunFailed, run_ranks
from benchmarks.harness.notes import Note, record
from benchmarks.harness.rank import memory_status, reset_peak_memory
from benchmarks.training.contestants import CONTESTANTS, Step, with_zeroimpl
from benchmarks.training.gpu_races import find_gpus
from benchmarks.training.measuring import simulation
from benchmarks.training.workloads import LLAMA_1B, WORKLOADS, Workload, llama

LONGER, MOST_TIME, ON_A_CARD = 8, 1.15, 256_000
UNTILED, TILED, DEEPSPEED = "zeroimpl", "zeroimpl, tiled", "DeepSpeed, tiled"
_BASE = replace(LLAMA_1B, vocabulary=128_000, sequences=1, checkpointing=True)
MODELS = {
    "cuda": _BASE,
    "cpu": replace(
        _BASE,
        title="Llama 1.2B's 16 layers and vocabulary, at an eighth of its width (48M)",
        architecture=partial(llama, layers=16, width=256, hidden=1024, heads=4),
        bf16=False,
    ),
    "simulated": replace(WORKLOADS["llama-tiny"], sequences=1, checkpointing=True),
}


@dataclass(frozen=True)
class _WithDeepSpeedsTiles(Workload):
    """A tile of an MLP is as long as the model is wide, and one of logits has 1 GiB."""

    def model(self, device: str = "cpu") -> nn.Module:
        from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

        def mlp_forward(mlp: nn.Module, x: torch.Tensor) -> torch.Tensor:
            tiles = -(-x.shape[1] // x.shape[2])
            return TiledMLP.apply(type(mlp).forward, mlp, x, tiles, list(mlp.parameters()))

        def summed(head: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return F.cross_entropy(head(x).float(), y, reduction="sum") / (self.tokens - 1)

        def forward(input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            x, head = model.model(input_ids).last_hidden_state, model.lm_head
            y, tiles = F.pad(labels[:, 1:], (0, 1), value=-100), x.shape[1] * self.vocabulary >> 28
            return TiledFusedLogitsLoss.apply(
                summed, head, x, y, None, tiles + 1, [head.weight], "sum"
            )

        model: Any = super().model(device)
        model.forward = forward
        for block in model.model.layers:
            block.mlp.forward = partial(mlp_forward, block.mlp)
        return model

    def loss(self, model: Any, batch: torch.Tensor) -> torch.Tensor:
        return model(input_ids=batch, labels=batch)


def _prepare(way: str, device: str, tokens: int) -> tuple[Step, torch.Tensor]:
    """Return a step at stage 3, and its batch."""
    workload, where = replace(MODELS[device], tokens=tokens), "cuda" if device == "cuda" else "cpu"
    (batch,) = workload.batches(0, 1)
    if way == DEEPSPEED:
        workload = _WithDeepSpeedsTiles(**vars(workload))
        # DeepSpeed fails if both gradients of the tied head lie in one bucket, as in a tiny model.
        small = {"reduce_bucket_size": 1000} if device == "simulated" else {}
        prepare = partial(CONTESTANTS["deepspeed-gpu"].prepare, **small)
        return prepare(workload.model(where), workload), batch.to(where)
    sizes = {"mlp_tokens": 8, "logits_tokens": 8} if device == "simulated" else {}
    tiling = {"enabled": way == TILED, **sizes}
    return with_zeroimpl(workload.model(where), workload, 3, tiling=tiling), batch.to(where)


def one_step(way: str, device: str, tokens: int) -> dict[str, float] | None:
    """Measure a step, or return None if it does not fit. A short one makes Adam's state."""
    with simulation(device, CONTESTANTS["deepspeed-gpu" if way == DEEPSPEED else "zeroimpl"]):
        step, batch = _prepare(way, device, tokens)
        step(batch[:, :16])
        torch.cuda.reset_peak_memory_stats() if device == "cuda" else reset_peak_memory()
        used = torch.cuda.memory_allocated() if device == "cuda" else memory_status("VmRSS")
        start = time.perf_counter()
        try:
            loss = step(batch).item()
        except torch.OutOfMemoryError:
            return None
        seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else memory_status("VmHWM")
    return {"loss": loss, "seconds": seconds, "peak": peak, "before": used}


def in_turns(tokens: int, rounds: int) -> dict[str, Any]:
    """Return the seconds and the losses of both engines' steps, apart from a short first one."""
    prepared = {way: _prepare(way, "cpu", tokens) for way in (UNTILED, TILED)}
    found: dict[str, Any] = {way: {"seconds": [], "losses": []} for way in prepared}
    for step, batch in prepared.values():
        step(batch[:, :16])
    for turn in range(rounds):
        for way in list(prepared)[:: -1 if turn % 2 else 1]:
            (step, batch), start = prepared[way], time.perf_counter()
            found[way]["losses"].append(step(batch).item())
            found[way]["seconds"].append(time.perf_counter() - start)
    return found


class Runs:
    """Runs steps in fresh processes, and keeps what they have measured."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self.rows, self.errors = args, list[dict[str, Any]](), list[str]()
        backend = "nccl" if args.device == "cuda" else "gloo"
        self.rig = Rig(args.device, backend, ranks=1, threads=args.threads)

    def call(self, function: str, *arguments: Any) -> Any:
        job = Job(f"{__name__}:{function}", list(arguments))
        return run_ranks(job, self._args.timeout, self.rig)[0]

    def step(self, way: str, tokens: int) -> dict[str, float] | None:
        found = self.call("one_step", way, self._args.device, tokens)
        command.progress(f"{way}, {tokens:,} tokens: {found or 'out of memory'}")
        self.rows += [{"way": way, "tokens": tokens, **found}] if found else []
        return found

    def longest(self, way: str, first: int) -> None:
        """Double the length until it does not fit, and then bisect. Note each result."""
        fits, fails, tokens = 0, 0, first
        for _ in range(self._args.tries):
            fits, fails = (tokens, fails) if self.step(way, tokens) else (fits, tokens)
            text = f"{fits:,} tokens" + (f"; {fails:,} do not fit" if fails else ", or more")
            record(f"The longest sequence of {way}", Note("measured", text, fits))
            tokens = (fits + fails) // 2 if fails else 2 * fits

    def table(self) -> str:
        return report.table(
            {
                "": row["way"],
                "Tokens": f"{row['tokens']:,}",
                "Peak MiB": f"{row['peak'] / 2**20:,.0f}",
                "Of which the step": f"{(row['peak'] - row['before']) / 2**20:,.0f}",
                "Seconds": f"{row['seconds']:.1f}",
                "Loss": f"{row['loss']:.4f}",
            }
            for row in self.rows
        )


def _memory(runs: Runs, tokens: int) -> str:
    for way, length in ((UNTILED, tokens), (TILED, tokens), (TILED, LONGER * tokens)):
        runs.step(way, length)
    if runs.rows[-1]["peak"] > runs.rows[0]["peak"]:
        runs.errors.append(f"{LONGER} times the length, tiled, takes more memory")
    return runs.table()


def _time(runs: Runs, tokens: int, rounds: int) -> str:
    found = runs.call("in_turns", tokens, rounds)
    tiled, untiled = found[TILED], found[UNTILED]
    ratios = [
        ours / plain for ours, plain in zip(tiled["seconds"], untiled["seconds"], strict=True)
    ]
    if not torch.allclose(torch.tensor(tiled["losses"]), torch.tensor(untiled["losses"]), 1e-4):
        runs.errors.append(f"the losses differ: {tiled['losses']} and {untiled['losses']}")
    return (
        f"At {tokens:,} tokens a tiled step takes {median(ratios):.2f} times as long "
        f"({min(ratios):.2f} to {max(ratios):.2f} over {rounds} rounds; the bar is {MOST_TIME}): "
        f"{median(tiled['seconds']):.2f} s against {median(untiled['seconds']):.2f} s."
    )


def _on_a_card(runs: Runs, tokens: int, only: list[str]) -> str:
    if "memory" in only:
        found = runs.step(TILED, tokens)
        text = f"{found['peak'] / 2**30:.1f} GiB, {found['seconds']:.0f} s" if found else "MISSES"
        record(f"A step of {tokens:,} tokens", Note("measured", text, float(bool(found))))
        if not found or not 0 < found["loss"] < float("inf"):
            runs.errors.append(f"{tokens:,} tokens do not train: {found or 'out of memory'}")
    searches = (UNTILED, tokens // LONGER), (DEEPSPEED, tokens), (TILED, tokens)
    for way, first in searches if "longest" in only else ():
        try:
            runs.longest(way, first)
        except RunFailed as error:
            runs.errors.append(f"{way}: {error}")
    return runs.table()


def main(argv: list[str] | None = None) -> int:
    parser = command.parser("long-context", __doc__)
    add, positive = parser.add_argument, command.positive
    add("--device", choices=list(MODELS), default="cpu", help="simulated rehearses cuda, small")
    add("--tokens", type=positive, help=f"the first length (1,024, or {ON_A_CARD:,} on a GPU)")
    add("--only", nargs="+", choices=["memory", "time", "longest"], help="time is the CPU's")
    add("--rounds", type=positive, default=5, help="of the comparison of time (5)")
    add("--tries", type=positive, default=4, help="lengths in a search for the longest (4)")
    add("--threads", type=positive, default=1, help="(1)")
    command.add_common(parser)
    args = parser.parse_args(argv)
    possible = ["memory", "time" if args.device == "cpu" else "longest"]
    if set(only := args.only or possible) - set(possible):
        parser.error(f"on the device {args.device}, --only takes {' and '.join(possible)}")
    command.require(parser, packages := ["transformers", *["deepspeed"] * ("longest" in only)])
    tokens = args.tokens or {"cpu": 1024, "cuda": ON_A_CARD, "simulated": 136}[args.device]
    runs, model = Runs(args), MODELS[args.device]
    sections = [f"{model.title}, {'bf16' if model.bf16 else 'fp32'}, on {runs.rig.describe()}"]
    if args.device == "cpu":
        sections += [_memory(runs, tokens)] if "memory" in only else []
        sections += [_time(runs, tokens, args.rounds)] if "time" in only else []
    else:
        try:
            sections.append(f"- GPU: {find_gpus(args.device)[1]}")
        except ValueError as error:
            parser.error(str(error))
        sections.append(_on_a_card(runs, tokens, only))
    command.publish(args, sections, packages, {"steps": runs.rows})
    return command.status(runs.errors)

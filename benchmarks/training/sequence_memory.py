"""How a rank's activation memory falls with `sequence_parallel_size`.

One sequence goes through a Llama at stage 3, on as many ranks as the size. Its activations are the
growth of the resident set in a forward and backward, after a short sequence has warmed up the rest.

The exit status is 1 if a size of P needs over 1.15 / P of what one rank needs for a sequence with
no mask. That is also the measure for those with a mask, which costs one rank far more.
"""

import os
from dataclasses import replace
from itertools import product
from unittest import mock

import torch

from benchmarks.harness import command, report
from benchmarks.harness.launch import Job, Rig, run_ranks
from benchmarks.harness.rank import memory_status, reset_peak_memory
from benchmarks.tools.estimate import RETURN_AT_ONCE
from benchmarks.training.contestants import with_zeroimpl
from benchmarks.training.workloads import shared_sequence

WORKLOAD = shared_sequence(layers=4, width=256, vocabulary=2048, tokens=4096)
SIZES = 1, 2, 4
CASES = list(product(("kept", "recomputed"), ("no mask", "padded", "packed")))
TOLERANCE = 1.15


def batch(kind: str, tokens: int) -> dict[str, torch.Tensor]:
    """Padding takes an eighth at each end, and the packed documents halve in length."""
    (ids,) = replace(WORKLOAD, tokens=tokens).batches(0, 1)
    given, places = {"input_ids": ids, "labels": ids}, torch.arange(tokens)[None]
    if kind == "padded":
        given["attention_mask"] = (places >= tokens // 8) & (places < tokens - tokens // 8)
    elif kind == "packed":
        starts = torch.tensor([tokens - (tokens >> n) for n in range(6)])
        given["position_ids"] = places - starts[torch.bucketize(places, starts, right=True) - 1]
    return given


def measure(tokens: int) -> list[int]:
    """Return this rank's bytes in each of the `CASES`."""
    found = []
    for blocks, kind in CASES:
        workload = replace(WORKLOAD, checkpointing=blocks == "recomputed")
        engine = with_zeroimpl(workload.model(), workload, stage=3).engine
        for length in (160, 160, tokens):
            given = batch(kind, length)
            reset_peak_memory()
            before = memory_status("VmRSS")
            engine.backward(engine(**given).loss)
            grown = memory_status("VmHWM") - before
            engine.step()
        found.append(grown)
        engine.destroy()
    return found


def main(argv: list[str] | None = None) -> int:
    parser = command.parser("sequence-memory", __doc__)
    add = parser.add_argument
    add("--tokens", type=command.positive, default=WORKLOAD.tokens, help="default: %(default)s")
    command.add_common(parser)
    args = parser.parse_args(argv)
    command.require(parser, ["transformers"])

    peaks, job = {}, Job(f"{__name__}:measure", [args.tokens])
    for size in SIZES:
        command.progress(f"sequence_parallel_size {size}")
        with mock.patch.dict(os.environ, RETURN_AT_ONCE):
            ranks = run_ranks(job, args.timeout, Rig(ranks=size))
        peaks[size] = dict(zip(CASES, map(max, zip(*ranks, strict=True)), strict=True))

    rows, errors = [], []
    for blocks, kind in CASES:
        row = {"Blocks": blocks, "Sequence": kind}
        for size in SIZES:
            peak = peaks[size][blocks, kind]
            share = size * peak / peaks[1][blocks, "no mask"]
            row[f"Size {size} (MiB)"] = f"{peak / 2**20:,.0f} ({share:.2f})"
            if size > 1 and share > TOLERANCE:
                errors.append(f"size {size}, {blocks}, {kind}: {share:.2f} times its share")
        rows.append(row)
    setting = replace(WORKLOAD, tokens=args.tokens).describe()
    legend = "In brackets: times the size, over what one rank needs with no mask."
    record = {"kind": "sequence-memory", "bytes": {s: [*p.values()] for s, p in peaks.items()}}
    sections = [f"{setting}. {legend}", report.table(rows)]
    command.publish(args, sections, ["transformers", "zeroimpl"], record)
    return command.status(errors)

"""Compare the peak memory and the step time that `zeroimpl estimate` predicts with real CPU ranks.

A rank's measured peak is the most that its process has had resident during three steps, less what
it had resident before it built the model. The times are those of the race's workloads, predicted
from the rates that the self-test measures. See docs/guides/estimating.md.
"""

import argparse
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import zeroimpl
from benchmarks.harness import command, report
from benchmarks.harness.launch import swap_directory
from benchmarks.harness.rank import memory_status, reset_peak_memory
from benchmarks.tools import step_time
from benchmarks.training.workloads import WORKLOADS
from zeroimpl.cli import estimate
from zeroimpl.device.heap import trim_heap
from zeroimpl.testing import run
from zeroimpl.tools.estimate.configs import config_for
from zeroimpl.tools.estimate.job import Setting
from zeroimpl.tools.estimate.models import checkpoint_blocks, from_transformers, loss_of

RANKS, STEPS, TOLERANCE = 2, 3, 0.1
RETURN_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": "65536"}
"""Makes glibc map each tensor by itself, so that a freed one stops being resident."""


def llama(layers: int, width: int, hidden: int, heads: int, groups: int, words: int) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden}
    attention = {"num_attention_heads": heads, "num_key_value_heads": groups}
    return {"model_type": "llama", "vocab_size": words, **sizes, **attention}


MODELS = {
    "GPT-2 124M": {"model_type": "gpt2"},
    "Llama 100M": llama(8, 768, 2048, 12, 4, 32000),
    "Llama 8B": llama(32, 4096, 14336, 32, 8, 128256),
    "Llama 405B": llama(126, 16384, 53248, 128, 8, 128256),
}
SMALL = {"gpt2": {"n_layer": 1}, "llama": {"num_hidden_layers": 1}}
LARGE_JOB = "--gpus 1024 --gpu-memory 80GB --host-memory 2TB --sequence-length 8192"


class Case(NamedTuple):
    model: str
    setting: Setting
    micro_batch: int = 1
    length: int = 128
    flags: str = "--precision fp32"

    def arguments(self) -> list[str]:
        sizes = f"--micro-batch {self.micro_batch} --sequence-length {self.length}"
        return f"--cpu-ranks {RANKS} {sizes} {self.flags}".split()


CASES = [
    *(Case("GPT-2 124M", Setting(stage)) for stage in range(4)),
    Case("GPT-2 124M", Setting(2, "disk")),
    Case("GPT-2 124M", Setting(3, "disk", "disk")),
    Case("GPT-2 124M", Setting(3), flags="--precision bf16"),
    Case("GPT-2 124M", Setting(3), 1, 768),
    Case("GPT-2 124M", Setting(3), 1, 768, "--precision fp32 --checkpointing"),
    Case("Llama 100M", Setting(1), flags="--precision bf16"),
    Case("Llama 100M", Setting(3)),
    Case("Llama 100M", Setting(3, "disk", "disk"), 4, 256),
]


def train(path: str, config: dict[str, Any], case: Case, steps: int) -> int:
    """Return the peak of the steps alone, without that of building the model."""
    empty = from_transformers(path).module
    model = type(empty)(empty.config).train()
    if "--checkpointing" in case.flags:
        checkpoint_blocks(model)
    engine, *_ = zeroimpl.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    reset_peak_memory()
    for _ in range(steps):
        tokens = torch.randint(model.config.vocab_size, (case.micro_batch, case.length))
        engine.backward(loss_of(model, tokens))
        engine.step()
    peak = memory_status("VmHWM")
    engine.destroy()
    return peak


def measure(small: str, path: str, config: dict[str, Any], case: Case) -> tuple[int, int]:
    """A model of one block and few words goes first, so that the baseline has all the code."""
    train(small, config, case._replace(micro_batch=1, length=8), steps=1)
    gc.collect()
    trim_heap()
    baseline = memory_status("VmRSS")
    return train(path, config, case, STEPS) - baseline, baseline


def measure_apart(heap: dict[str, str], *arguments: Any) -> tuple[int, int]:
    """Fork the ranks from a new process, since glibc reads `heap` only when a process starts."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, heap), ProcessPoolExecutor(1, spawn) as process:
        return max(process.submit(run, measure, RANKS, *arguments, timeout=1800).result())


def write_model(folder: str, name: str, values: dict[str, Any]) -> str:
    (path := Path(folder, f"{name}.json")).write_text(json.dumps(values))
    return str(path)


def compare(case: Case, folder: str, heaps: list[dict[str, str]]) -> tuple[list[str], float]:
    values = MODELS[case.model]
    path = write_model(folder, "model", values)
    small = write_model(folder, "small", values | SMALL[values["model_type"]] | {"vocab_size": 64})
    estimate.add_arguments(parser := argparse.ArgumentParser())
    estimator = estimate.estimator_for(parser.parse_args([path, *case.arguments()]))
    row, config = estimator.row(case.setting), config_for(estimator.job.base, case.setting, folder)
    predicted, peaks = row.needs.host // RANKS, []
    for heap in heaps:
        peaks.append(measure_apart(heap, small, path, config, case))
    (measured, baseline), *others = peaks
    error = predicted / measured - 1
    tokens = f"{case.micro_batch} x {case.length}"
    training = case.flags.replace("--precision ", "").replace(" --", ", ")
    sizes = row.state.device, row.buffers, row.activations or 0, predicted, measured
    rest = baseline, *(peak for peak, _ in others)
    cells = [*map(megabytes, sizes), f"{error:+.1%}", *map(megabytes, rest)]
    return [case.model, str(case.setting), training, tokens, *cells], error


def megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.0f}"


def cost_of_a_large_job(folder: str, flags: str) -> str:
    path = write_model(folder, "large", MODELS["Llama 405B"])
    words = [sys.executable, "-m", "zeroimpl", "estimate", path, *flags.split()]
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words} failed")
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    return f"Llama 405B {flags}: {seconds:.1f} CPU-seconds, {megabytes(peak)} MB"


def compare_memory(options: argparse.Namespace) -> list[str]:
    heaps = [RETURN_AT_ONCE, *[{}] * options.default_heap]
    header = ["model", "setting", "training", "tokens", "state", "buffers", "activations"]
    header += ["predicted", "measured", "error", "baseline", *["default heap"] * (len(heaps) - 1)]
    rows, worst = [], 0.0
    with tempfile.TemporaryDirectory(dir=swap_directory()) as folder:
        for flags in ("--checkpointing", "--accumulation 8") if options.cases is None else ():
            print(cost_of_a_large_job(folder, f"{LARGE_JOB} {flags}"), flush=True)
        for index in options.cases or range(len(CASES)):
            cells, error = compare(CASES[index], folder, heaps)
            command.progress(" | ".join(cells))
            rows.append(dict(zip(header, cells, strict=True)))
            worst = max(worst, abs(error))
    print("MB a rank:", report.table(rows), sep="\n\n")
    return [f"a peak is off by {worst:.1%}"] * (worst > TOLERANCE)


def compare_time(options: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        rates = options.rates or Path(folder, "rates.json")
        table, worst = step_time.compare(options.workloads, options.contestant, rates)
    print(f"ms a step, {step_time.SETTINGS[options.contestant]}:", table, sep="\n\n")
    return [f"a step time is off by {worst:.1%}"] * (worst > step_time.TOLERANCE)


def main(argv: list[str] | None = None) -> int:
    parser = command.parser("estimate", __doc__)
    parser.add_argument("--measure", choices=["memory", "time"], help="only this (default: both)")
    add = parser.add_argument_group("memory").add_argument
    add("--cases", type=int, nargs="+", choices=range(len(CASES)), help="only these rows")
    add("--default-heap", action="store_true", help="also with glibc as it comes")
    add = parser.add_argument_group("time").add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=step_time.RACED, metavar="NAME")
    add("--contestant", choices=step_time.SETTINGS, default="zeroimpl", help="the stage and store")
    add("--rates", type=command.output_file, metavar="FILE", help="use these, or save them here")
    options = parser.parse_args(argv)
    errors = compare_memory(options) if options.measure != "time" else []
    return command.status(errors + (compare_time(options) if options.measure != "memory" else []))

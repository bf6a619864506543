"""Run one Trainer script on DeepSpeed, and on zeroimpl with --as-deepspeed, and compare the losses.

The exit status is 1 if they differ by more than a case's tolerance.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import command
from benchmarks.harness.launch import LOG_LINES, RANKS, ROOT, RunFailed, swap_directory

SCRIPT = Path(__file__).resolve().with_name("trainer_script.py")
TOLERANCE = 0.005
TIMEOUT = 1800

# Without this call DeepSpeed takes a gloo world for a single rank.
_START_DEEPSPEED = (
    "import deepspeed, runpy, sys; deepspeed.init_distributed('gloo'); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)
LAUNCHERS = {
    "DeepSpeed": [
        *("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"),
        *("--no-python", sys.executable, "-c", _START_DEEPSPEED),
    ],
    "zeroimpl": ["-m", "zeroimpl", "run", "--as-deepspeed", f"--nproc-per-node={RANKS}"],
}
_FLAGS = """
    --use_cpu --do_train --do_eval --max_steps 6 --per_device_train_batch_size 1
    --per_device_eval_batch_size 2 --gradient_accumulation_steps 2 --learning_rate 1e-4
    --warmup_steps 1 --weight_decay 0.01 --logging_steps 1 --save_strategy no --report_to none
"""


class Case(NamedTuple):
    zero: dict[str, Any]
    flags: str = ""
    tolerance: float = TOLERANCE
    resumes: str | None = None
    """The library whose checkpoint of step 3 zeroimpl goes on from."""


_HOST = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
CASES = {
    "stage1": Case({"stage": 1}),
    "stage2": Case({"stage": 2}),
    "stage3": Case({"stage": 3}),
    "offload": Case({"stage": 3, **_HOST}),
    "lora": Case({"stage": 3}, "--lora --gradient_checkpointing --learning_rate 3e-3"),
    "bf16": Case({"stage": 3}, "--bf16", tolerance=0.05),
    "resume": Case({"stage": 3}, resumes="zeroimpl"),
    "switch": Case({"stage": 3}, resumes="DeepSpeed"),
}


def trainer_config(**zero: Any) -> dict[str, Any]:
    """A config that leaves to the Trainer all that it can fill in."""
    sizes = ("reduce_bucket_size",)
    if zero["stage"] == 3:
        sizes += ("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
        zero = {"stage3_gather_16bit_weights_on_model_save": True, **zero}
    top = """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps
        gradient_clipping"""
    return {
        **dict.fromkeys(top.split(), "auto"),
        "bf16": {"enabled": "auto"},
        "zero_optimization": dict.fromkeys(sizes, "auto") | zero,
    }


def compare(case: Case) -> tuple[list[float], list[float]]:
    """Return DeepSpeed's losses in an unbroken run, and zeroimpl's."""
    with tempfile.TemporaryDirectory(prefix="zeroimpl-bench-", dir=swap_directory()) as name:

        def run(library: str, *flags: Any) -> list[float]:
            if case.resumes == library and not flags:
                flags = ("--save_strategy", "steps", "--save_steps", 3)
            return losses(library, case, Path(name, library), flags)

        theirs = run("DeepSpeed")
        if case.resumes is None:
            return theirs, run("zeroimpl")
        if case.resumes == "zeroimpl":
            run("zeroimpl")
        checkpoint = Path(name, case.resumes, "checkpoint-3")
        return theirs, run("zeroimpl", "--resume_from_checkpoint", checkpoint)


def losses(library: str, case: Case, folder: Path, more: tuple[Any, ...]) -> list[float]:
    """Return the loss of each step, and then that of the evaluation."""
    folder.mkdir(exist_ok=True)
    config = folder / "ds_config.json"
    config.write_text(json.dumps(trainer_config(**case.zero)))
    flags = [*_FLAGS.split(), *case.flags.split(), *more, "--deepspeed", config]
    _python([*LAUNCHERS[library], SCRIPT, *flags, "--output_dir", folder])
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]


def _python(arguments: list[Any]) -> None:
    environment = os.environ | {
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        # DeepSpeed compiles its operators on first use, and looks for ninja on the PATH.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }
    words = [sys.executable, *map(str, arguments)]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, cwd=ROOT, env=environment, **pipes) as process:
        try:
            log, _ = process.communicate(timeout=TIMEOUT)
        finally:
            process.terminate()  # which the launcher passes on to its ranks
    if process.returncode:
        raise RunFailed("\n".join(log.splitlines()[-4 * LOG_LINES :]))


def main(argv: list[str] | None = None) -> int:
    parser = command.parser("drop-in", __doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args(argv).cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CASES)}")
    print(
        "| Case | DeepSpeed's first, last and evaluation loss | zeroimpl's | Largest difference |"
    )
    print("|---|---|---|--:|")
    failed = []
    for name in names:
        theirs, ours = compare(CASES[name])
        gaps = [abs(a - b) for a, b in zip(theirs, ours, strict=True)]
        cells = (", ".join(f"{run[i]:.4f}" for i in (0, -2, -1)) for run in (theirs, ours))
        print(f"| {name} | {' | '.join(cells)} | {max(gaps):.1e} |", flush=True)
        if not all(gap <= CASES[name].tolerance for gap in gaps):
            failed.append(name)
    if failed:
        print(f"The losses differ by more than the tolerance in: {', '.join(failed)}")
    return bool(failed)

"""`python -m benchmarks` lists the subjects, and `python -m benchmarks SUBJECT ...` runs one."""

import importlib
import sys

from benchmarks.harness.launch import stop_ranks_on_signals

# Each subject's module, which is imported only to run it, and what it measures or does.
SUBJECTS = {
    "race": ("training.race", "step time, memory and loss against DeepSpeed, FSDP2 and DDP"),
    "overhead": ("training.overhead", "the runtime's own time, apart from computing and sending"),
    "scaling": ("training.scaling", "start-up, step time and memory as a model gets deeper"),
    "soak": ("training.soak", "whether a long run leaks memory, files, threads or time"),
    "generate": ("training.generate", "generating at stage 3 against the unsharded model"),
    "sequence-memory": ("training.sequence_memory", "activations at each sequence_parallel_size"),
    "long-context": ("training.long_context", "the length and the time that tiled layers bring"),
    "aio": ("io.aio", "the I/O engine against fio"),
    "nvme": ("io.nvme", "training with all state on disk, against fio"),
    "kernel": ("kernels.cpu", "the CPU optimizer kernel against memory's speed and DeepSpeed"),
    "kernel-gpu": ("kernels.cuda", "the CUDA kernels' bandwidth against a copy"),
    "checkpoint": ("checkpoints.save_and_load", "saving and loading against DeepSpeed and torch"),
    "cluster": ("cluster.slow_link", "time and traffic on two nodes with a slow link"),
    "convergence": ("cluster.convergence", "what compressed communication costs in loss"),
    "planning": ("cluster.planning", "`zeroimpl.forecast` on jobs of thousands of ranks"),
    "estimate": ("tools.estimate", "`zeroimpl estimate` against measured memory and step time"),
    "init-memory": ("tools.init_memory", "peak memory while a sharded model is built"),
    "drop-in": ("tools.drop_in", "one Trainer script's losses on DeepSpeed and on zeroimpl"),
    "screenshot": ("tools.screenshot", "retakes the manual's picture of `zeroimpl report`"),
    "gpu": ("gpu.suite", "the demo, the tests and the race on GPUs, until a deadline"),
    "plots": ("harness.plots", "draws the manual's plots from results"),
}


def usage() -> str:
    lines = (f"  {name:<17}{summary}" for name, (_, summary) in SUBJECTS.items())
    return "\n".join(["usage: python -m benchmarks SUBJECT [--help | OPTION ...]", "", *lines])


def main(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        print(usage())
        return 0
    subject, *options = argv
    if subject not in SUBJECTS:
        print(f"{usage()}\n\nerror: there is no subject {subject!r}", file=sys.stderr)
        return 2
    return importlib.import_module(f"benchmarks.{SUBJECTS[subject][0]}").main(options) or 0


if __name__ == "__main__":
    stop_ranks_on_signals()
    sys.exit(main(sys.argv[1:]))

"""What the runtime costs GPT-2, apart from moving bytes.

A GPT-2 of the same depth and almost no width has the same hooks, saved tensors, votes and
collectives, but nothing to compute or to send. All that it takes under zeroimpl, beyond forward
and backward alone, is overhead. Two more runs cut that into three parts. The middle one is an
upper bound on what it costs to make any model train right.
"""

import argparse

from benchmarks.launch import launch
from benchmarks.results import Summary
from benchmarks.train import WARMUP

RUNS = {
    "GPT-2 124M, zeroimpl stage 3": ("zeroimpl", "gpt2", 3),
    "Its skeleton, zeroimpl stage 3": ("zeroimpl", "skeleton", 100),
    "Its skeleton, the same without gathers and reductions": ("votes-only", "skeleton", 100),
    "Its skeleton, stage 2 with one message a step": ("no-safety", "skeleton", 100),
    "Its skeleton, forward + backward alone": ("compute", "skeleton", 100),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    rounds = [
        [launch(*run, WARMUP, timeout=600) for run in RUNS.values()]
        for _ in range(max(parser.parse_args().rounds, 1))
    ]
    medians = [Summary.of(list(runs)).median_seconds for runs in zip(*rounds, strict=True)]
    print("| Run | Step (ms) |\n|---|--:|")
    for title, seconds in zip(RUNS, medians, strict=True):
        print(f"| {title} | {seconds * 1e3:,.1f} |")
    step, sharded, unsent, unguarded, alone = medians
    parts = {
        "Collecting gradients, and the step": unguarded - alone,
        "Release, both safety nets, votes and the watchdog": unsent - unguarded,
        "Launching and awaiting collectives": sharded - unsent,
    }
    print()
    for title, seconds in parts.items():
        print(f"{title}: {seconds * 1e3:.1f} ms, {seconds / step:.2%} of a step.")


if __name__ == "__main__":
    main()

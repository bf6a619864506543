"""Time the I/O engine beside fio, on files of one size and with the same settings.

Both read and write files that already have their blocks, with O_DIRECT and on huge pages. They take
turns within each round, so a change in the disk's load reaches both.
"""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pydantic import ValidationError
from torch import Tensor

from benchmarks.harness import command
from benchmarks.harness.command import positive
from benchmarks.harness.launch import swap_directory
from zeroimpl.aio import Request, SwapFile
from zeroimpl.aio.bandwidth import random_buffer
from zeroimpl.cli.arguments import byte_count, existing_directory
from zeroimpl.config.offload import Aio

# From glibc 2.35 on, this puts fio's buffers on transparent huge pages, as ours are. The padding
# here and `iomem_align` keep them clear of the small pages at either end of the heap.
HUGE_PAGES = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.top_pad=4194304"


class Fio:
    """fio on one file, in which each of `jobs` jobs has a part of its own."""

    def __init__(self, folder: str, size: int, jobs: int, settings: Aio) -> None:
        self.folder, self.jobs, self.settings = folder, jobs, settings
        self.part = self._share(size)

    def seconds(self, direction: str, nbytes: int) -> float:
        """The time to "read" or "write" `nbytes` in all, by fio's clock: without its start-up."""
        if not nbytes:
            return 0.0
        depth = self.settings.queue_depth
        options = {
            "name": "swap",
            "filename": "swap",
            "rw": direction,
            "ioengine": "libaio",
            "direct": 1,
            "numjobs": self.jobs,
            "size": self.part,
            "offset_increment": self.part,
            "io_size": self._share(nbytes),
            "bs": self.settings.block_size,
            "iodepth": depth,
            "iodepth_batch_submit": 1 if self.settings.single_submit else depth,
            "iodepth_batch_complete_min": 1,
            "iodepth_batch_complete_max": depth,
            "iodepth_low": depth if self.settings.overlap_events else 0,
            "iomem_align": 2**21,
            "gtod_reduce": 1,
            "group_reporting": 1,
        }
        result = subprocess.run(
            ["fio", "--output-format=json", *(f"--{k}={v}" for k, v in options.items())],
            cwd=self.folder,
            env={**os.environ, "GLIBC_TUNABLES": HUGE_PAGES},
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise RuntimeError(f"fio failed: {result.stderr or result.stdout}")
        report = json.loads(result.stdout[result.stdout.index("{") :])["jobs"][0][direction]
        return max(report["runtime"], 1) / 1000 * nbytes / report["io_bytes"]

    def _share(self, nbytes: int) -> int:
        """One job's bytes, rounded up to whole blocks."""
        return -(-nbytes // (self.jobs * self.settings.block_size)) * self.settings.block_size


@contextmanager
def written_file(directory: str, size: int, jobs: int, settings: Aio) -> Iterator[Fio]:
    """Yield fio on a temporary file that has been written once.

    A job stands for one of zeroimpl's submitting threads, of which each rank has
    `intra_op_parallelism`.
    """
    if shutil.which("fio") is None:
        raise SystemExit("This benchmark needs `fio` on PATH; please install it.")
    with tempfile.TemporaryDirectory(prefix="fio-", dir=directory) as folder:
        fio = Fio(folder, size, jobs, settings)
        with open(os.path.join(folder, "swap"), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, fio.part * jobs)
        fio.seconds("write", size)
        yield fio


def engine_seconds(start: Callable[[int, Tensor], Request], buffer: Tensor, size: int) -> float:
    """The time to go over `size` bytes of a file, in requests of the buffer's length."""
    began = time.perf_counter()
    requests = [start(offset, buffer[: size - offset]) for offset in range(0, size, len(buffer))]
    for request in requests:
        request.wait()
    return time.perf_counter() - began


def compare(directory: str, size: int, request_size: int, rounds: int, settings: Aio) -> None:
    jobs = settings.intra_op_parallelism
    with (
        written_file(directory, size, jobs, settings) as fio,
        SwapFile(directory, settings) as file,
    ):
        size = fio.part * jobs
        buffer = random_buffer(min(request_size, size))
        file.reserve(0, size)
        engine_seconds(file.write, buffer, size)
        print(f"{size:,} bytes on {file.backend}, medians of {rounds} rounds\n{settings}\n")
        print("        zeroimpl GB/s  fio GB/s  ratio  (lowest to highest)")
        for direction, start in (("read", file.read), ("write", file.write)):
            contestants = {
                "zeroimpl": partial(engine_seconds, start, buffer, size),
                "fio": partial(fio.seconds, direction, size),
            }
            speeds: dict[str, list[float]] = {name: [] for name in contestants}
            for turn in range(rounds):
                for name in sorted(contestants, reverse=turn % 2 == 1):
                    speeds[name].append(size / contestants[name]() / 1e9)
            ratios = [ours / theirs for ours, theirs in zip(*speeds.values(), strict=True)]
            ours, theirs = map(statistics.median, speeds.values())
            print(
                f"{direction:<8}{ours:13.2f}{theirs:10.2f}{statistics.median(ratios):7.2f}"
                f"  ({min(ratios):.2f} to {max(ratios):.2f})"
            )


def main(argv: list[str] | None = None) -> None:
    default = Aio()
    parser = command.parser("aio", __doc__)
    parser.add_argument("directory", type=existing_directory, nargs="?", help="default: build/swap")
    parser.add_argument("--size", type=byte_count, default="2G", help="of each of the two files")
    parser.add_argument("--request-size", type=byte_count, default="64M", help="of each tensor")
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--block-size", type=byte_count, default=default.block_size)
    parser.add_argument("--queue-depth", type=positive, default=default.queue_depth)
    parser.add_argument("--threads", type=positive, default=default.intra_op_parallelism)
    parser.add_argument("--single-submit", action="store_true")
    parser.add_argument("--no-overlap", action="store_true")
    args = parser.parse_args(argv)
    if not args.size or not args.request_size or args.request_size % 4096:
        parser.error("the sizes must be positive, and that of a request a multiple of 4096")
    try:
        settings = Aio(
            block_size=args.block_size,
            queue_depth=args.queue_depth,
            intra_op_parallelism=args.threads,
            single_submit=args.single_submit,
            overlap_events=not args.no_overlap,
        )
    except ValidationError as error:
        parser.error(str(error))
    compare(args.directory or swap_directory(), args.size, args.request_size, args.rounds, settings)

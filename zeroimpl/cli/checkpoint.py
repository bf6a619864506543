"""Inspect, verify or export a checkpoint of zeroimpl's or DeepSpeed's."""

import argparse
import os
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroimpl.cli.arguments import byte_count

if TYPE_CHECKING:
    from zeroimpl.checkpoint.contents import Checkpoint

NAME = "checkpoint"

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_VERIFY_CHUNK_BYTES = 2**26


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    subs = {}
    for name, action in (("inspect", _inspect), ("verify", _verify), ("export", _export)):
        subs[name] = sub = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        sub.add_argument("path", metavar="PATH", help="the checkpoint directory, or one tag's")
        sub.add_argument("--tag", help="default: the one that PATH/latest names")
        sub.set_defaults(action=action)
    subs["inspect"].add_argument("--tensors", action="store_true", help="list every tensor")
    export = subs["export"]
    export.add_argument("output", metavar="OUTPUT", type=Path, help="the directory to write to")
    export.add_argument(
        "--dtype",
        type=str.lower,
        choices=[*_DTYPES.values(), *_DTYPES],
        help="the weights' dtype; float32 keeps the masters exactly (default: as in training)",
    )
    export.add_argument(
        "--max-shard-size", type=byte_count, default="5G", help="per file (default: %(default)s)"
    )
    export.add_argument("--exclude-frozen", action="store_true", help="only what was trained")
    export.add_argument(
        "--exclude-extra-state", action="store_true", help="leave out what is not a plain tensor"
    )
    export.add_argument("--force", action="store_true", help="replace weights that OUTPUT has")


def run(options: argparse.Namespace) -> None:
    from zeroimpl.checkpoint.opening import open_alone

    with closing(open_alone(options.path, options.tag)) as checkpoint:
        options.action(checkpoint, options)


def _inspect(checkpoint: "Checkpoint", options: argparse.Namespace) -> None:
    """Say what a checkpoint holds, without reading its tensors."""
    entries, progress = checkpoint.entries, checkpoint.progress
    rows = {
        "directory": checkpoint.directory,
        "format": checkpoint.format,
        "ranks": checkpoint.world_size,
        "stage": checkpoint.stage,
        "step": f"{progress.global_steps:,} ({progress.skipped_steps:,} skipped)",
        "size": f"{sum(run.nbytes for run in checkpoint.all_runs()):,} bytes",
    }
    for kind in ("trained", "frozen", "buffer"):
        counts: Counter[str] = Counter()
        for entry in (entry for entry in entries.values() if entry.kind == kind):
            counts[_dtype_name(entry.dtype)] += entry.numel
        rows[kind] = ", ".join(f"{count:,} x {dtype}" for dtype, count in counts.items()) or None
    rows["optimizer"] = ", ".join(sorted({k for e in entries.values() for k in e.state})) or None
    print("\n".join(f"{label:10} {value}" for label, value in rows.items() if value is not None))
    for name, entry in entries.items() if options.tensors else ():
        tied = f", also {', '.join(entry.aliases)}" if entry.aliases else ""
        print(f"{name}: {list(entry.shape)} {_dtype_name(entry.dtype)}, {entry.kind}{tied}")


def _verify(checkpoint: "Checkpoint", options: argparse.Namespace) -> None:
    """Read all of a checkpoint, and compare it with its checksums."""
    from zeroimpl.checkpoint.contents import ByteRange

    runs = checkpoint.all_runs()
    with _progress_bar(total := sum(run.nbytes for run in runs)) as bar:
        for file, offset, nbytes in runs:
            for start in range(0, nbytes, _VERIFY_CHUNK_BYTES):
                count = min(_VERIFY_CHUNK_BYTES, nbytes - start)
                checkpoint.verify([ByteRange(file, offset + start, count)])
                bar.update(count)
    if not (unchecked := [run for run in runs if not checkpoint.has_checksum(run)]):
        files = len({run.file for run in runs})
        print(f"{checkpoint.directory} is intact: {total:,} bytes in {files} file(s).")
        return
    unknown = sum(run.nbytes for run in unchecked)
    print(
        f"{checkpoint.directory} could not be fully verified. {total - unknown:,} bytes match "
        f"their checksums. The other {unknown:,} are present, but have no checksum, so damage to "
        "them cannot be found. They are in:"
    )
    print(*sorted({f"  {run.file}" for run in unchecked}), sep="\n")


def _export(checkpoint: "Checkpoint", options: argparse.Namespace) -> None:
    """Write the weights as safetensors files that from_pretrained opens."""
    import torch

    from zeroimpl.checkpoint.contents import CheckpointError
    from zeroimpl.checkpoint.export.offline import WEIGHT_FILES, export, weights_of

    output = options.output
    existing = os.listdir(output) if output.exists() else []
    if not options.force and (old := next(filter(WEIGHT_FILES.fullmatch, existing), None)):
        raise CheckpointError(f"{output / old} exists. Choose another directory, or add --force.")
    dtype = options.dtype and getattr(torch, _DTYPES.get(options.dtype, options.dtype))
    weights = weights_of(checkpoint, dtype, options.exclude_frozen)
    with _progress_bar(sum(w.shape.numel() * w.dtype.itemsize for w in weights.values())) as bar:
        settings = {"progress": bar.update, "without_extras": options.exclude_extra_state}
        written = export(checkpoint, weights, output, options.max_shard_size, **settings)
    print(*written, sep="\n")


def _progress_bar(nbytes: int) -> Any:
    from tqdm import tqdm

    return tqdm(total=nbytes, unit="B", unit_scale=True)


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")

"""Finding a checkpoint, and opening it in whichever format it has."""

import os
from pathlib import Path
from typing import Any

from zeroimpl.checkpoint.contents import Checkpoint
from zeroimpl.checkpoint.deepspeed import is_deepspeed, open_deepspeed
from zeroimpl.checkpoint.format import manifest, publishing, tags
from zeroimpl.checkpoint.format.reader import Reader
from zeroimpl.checkpoint.job import EngineState
from zeroimpl.checkpoint.together import everywhere, on_each, require_same

LOADING = "Loading the checkpoint"


def open_alone(path: str | os.PathLike[str], tag: Any = None) -> Checkpoint:
    root = tags.as_directory(path)
    if (found := _find(root, tag)) is None:
        raise tags.no_such_tag(root, tag)
    if _is_foreign(root / found):
        return open_deepspeed(root / found)
    return Reader(root / found, manifest.read(root / found))


def open_together(
    job: EngineState, path: str | os.PathLike[str], tag: Any, options: Any
) -> Checkpoint | None:
    """Open the same checkpoint on all ranks, or return None if there is no `latest` file.

    Hosts with disks of their own may have different ones, or none. The newest counts.
    """

    def look() -> tuple[Any, str | None, int | None, bool]:
        root = tags.as_directory(path)
        asked = None if tag is None else str(tag), options
        if (found := _find(root, tag, job.config.checkpoint.load_universal)) is None:
            return asked, None, None, False
        return asked, found, manifest.saved_at(root / found), _is_foreign(root / found)

    passes, control = job.runtime.passes, job.runtime.passes.control
    seen = everywhere(lambda message: passes.barrier("load_checkpoint", message)[1], LOADING, look)
    asked, found, times, foreign = zip(*seen, strict=True)
    require_same("the tag and the options to load", list(asked), "Pass the same on every rank.")
    root = tags.as_directory(path)
    if not (candidates := [rank for rank, one in enumerate(found) if one is not None]):
        if tag is None:
            return None
        raise tags.no_such_tag(root, tag)
    source = max(candidates, key=lambda rank: times[rank] or 0)
    directory = root / found[source]
    if foreign[source]:
        return on_each(
            control.exchange, LOADING, lambda: open_deepspeed(directory, job.named_groups)
        )
    text = on_each(
        control.exchange,
        LOADING,
        lambda: manifest.read(directory) if control.rank == source else b"",
    )
    text = control.broadcast(text, source)
    return on_each(control.exchange, LOADING, lambda: Reader(directory, text))


def _find(root: Path, tag: Any, universal: bool = False) -> str | None:
    publishing.wait_for_saves(root)
    found = tags.find_tag(root, tag, universal)
    return "" if found is None and tag is None and root.is_dir() and is_deepspeed(root) else found


def _is_foreign(directory: Path) -> bool:
    return not os.path.lexists(directory / manifest.NAME) and is_deepspeed(directory)

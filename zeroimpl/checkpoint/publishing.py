"""Turning the ranks' files into a checkpoint, so that a crash at any moment loses nothing.

    1. Each rank writes a file whose name no earlier save has used, and syncs it.
    2. A leader writes the manifest and `latest` under temporary names, and syncs them.
    3. It renames the manifest. From here on the tag is the new save; until here, the old one.
    4. It renames `latest`.
    5. It deletes what is no longer needed.

The ranks compare notes after each step. Rank 0 leads; with node-local storage, the first rank of
each disk does.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from zeroimpl.checkpoint import manifest, tags
from zeroimpl.checkpoint.contents import CheckpointError
from zeroimpl.checkpoint.manifest import Manifest
from zeroimpl.checkpoint.paths import sync_directory, temporary_name, write_new
from zeroimpl.config.checkpoint import Checkpoints

logger = logging.getLogger("zeroimpl")

_TEMPORARY = re.compile(rf"\.({re.escape(manifest.NAME)}|{tags.LATEST})\.[0-9a-f]{{12}}\.tmp")


@dataclass
class Destination:
    root: Path
    tag: str
    save_latest: bool
    settings: Checkpoints

    @property
    def directory(self) -> Path:
        return self.root / self.tag

    def create(self) -> None:
        missing = [path for path in (self.directory, *self.directory.parents) if not path.exists()]
        os.makedirs(self.directory, exist_ok=True)
        for path in missing:
            sync_directory(path.parent)


class Publication:
    """Steps 2 to 5, as one rank takes them."""

    def __init__(self, destination: Destination, rank: int) -> None:
        self._to, self._rank = destination, rank
        self._renames: dict[Path, Path] = {}
        self._leads = False

    def stage(self, listed: Manifest) -> None:
        to = self._to
        self._leads = self._is_leader([file.name for file in listed.files])
        if self._leads:
            texts = {to.directory / manifest.NAME: manifest.encode(listed)}
            if to.save_latest:
                texts[to.root / tags.LATEST] = to.tag.encode()
            for path, text in texts.items():
                self._renames[path] = temporary_name(path)
                with writing(path, len(text)):
                    write_new(self._renames[path], text)

    def commit(self) -> None:
        for path, temporary in self._renames.items():
            with writing(path, 0):
                os.replace(temporary, path)
                sync_directory(path.parent)

    def abandon(self) -> None:
        for temporary in self._renames.values():
            with suppress(OSError):
                os.unlink(temporary)

    def tidy(self, listed: Manifest) -> None:
        """The save has succeeded, so a file that cannot be deleted is only worth a warning."""
        if not self._leads:
            return
        try:
            _delete_own_files(self._to.directory, but={file.name for file in listed.files})
            _delete_own_files(self._to.root, only_temporary=True)
            for directory in self._expired():
                with suppress(FileNotFoundError):  # first, so that no half of a save passes for one
                    os.unlink(directory / manifest.NAME)
                _delete_own_files(directory)
                while directory != self._to.root and not os.listdir(directory):
                    os.rmdir(directory)
                    directory = directory.parent
        except (OSError, CheckpointError) as error:
            logger.warning("The checkpoint is saved, but an old one was not deleted: %s", error)

    def _is_leader(self, names: list[str]) -> bool:
        directory = self._to.directory
        if self._to.settings.use_node_local_storage:
            here = set(os.listdir(directory))
            return here.isdisjoint(names[: self._rank])
        for rank, name in enumerate(names if self._rank == 0 else ()):
            if not (directory / name).exists():
                raise CheckpointError(
                    f"Rank 0 does not find rank {rank}'s file in {directory}. Pass one directory "
                    "that all ranks share or, if each host has a disk of its own, set "
                    "checkpoint.use_node_local_storage."
                )
        return self._rank == 0

    def _expired(self) -> list[Path]:
        """List the older tags of this series, and the remains of saves that were cut off."""
        to, keep = self._to, self._to.settings.keep_last
        if keep is None:
            return []
        spared = {to.directory.resolve()}
        if os.path.lexists(to.root / tags.LATEST):
            spared.add((to.root / tags.read_latest(to.root)).resolve())
        times, remains = {}, []
        for path in to.root.glob("/".join("*" for _ in Path(to.tag).parts)):
            if _series(path) != _series(to.directory) or path == to.directory:
                continue
            if not path.is_dir() or path.resolve() != to.root.resolve() / path.relative_to(to.root):
                continue  # no link is followed
            if (time := manifest.saved_at(path)) is not None:
                times[path] = time
            elif not os.path.lexists(path / manifest.NAME):
                remains.append(path)
        older = sorted(times, key=times.__getitem__, reverse=True)[keep - 1 :]
        return [path for path in (*older, *remains) if path.resolve() not in spared]


@contextmanager
def writing(path: Path, nbytes: int) -> Iterator[None]:
    """Give a failure the file's name and a remedy."""
    try:
        yield
    except OSError as error:
        needs = f" It needs {nbytes:,} bytes." if nbytes else ""
        raise CheckpointError(
            f"{path} could not be written: {error.strerror or error}.{needs} Make room or repair "
            "the disk, or choose another directory, and save again."
        ) from error


def _series(directory: Path) -> str:
    return re.sub(r"[0-9]+", "0", str(directory))


def _delete_own_files(
    directory: Path, but: frozenset[str] | set[str] = frozenset(), only_temporary: bool = False
) -> None:
    """Whatever else the script has put there stays."""
    for name in os.listdir(directory):
        is_rank_file = not only_temporary and re.fullmatch(manifest.RANK_FILE, name)
        if (is_rank_file or _TEMPORARY.fullmatch(name)) and name not in but:
            with suppress(FileNotFoundError):
                os.unlink(directory / name)

"""Turning the ranks' files into a checkpoint, so that a crash at any moment loses nothing.

    1. Each rank writes a file whose name no earlier save has used, and syncs it.
    2. A leader writes the manifest and `latest` under temporary names, and syncs them.
    3. It renames the manifest. Until now the tag was the old save, and now it is the new one.
    4. It renames `latest`.
    5. It deletes the files and the tags that are no longer needed.

The ranks vote between the steps, so none goes on after another has failed. The leader is rank 0, or
with node-local storage the first rank on each disk.

Note [Two jobs, one tag]
    In step 5, a file that the manifest does not list may be left from a crash. But it may also
    belong to a save that another job is about to publish, and deleting it then would publish a
    broken checkpoint. Shared disks have no dependable locks, so both sides keep to an order:

    to publish    write the temporary manifest, look for a deletion mark, look for the files, rename
    to delete     leave a mark, delete the temporary manifest, read the manifest, delete the files

    However the two interleave, either the other job's save fails, or its files are spared.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from zeroimpl.checkpoint.contents import CheckpointError
from zeroimpl.checkpoint.format import manifest, tags
from zeroimpl.checkpoint.format.manifest import Manifest
from zeroimpl.checkpoint.paths import sync_directory, temporary_name, write_new
from zeroimpl.config.schema import CheckpointConfig

logger = logging.getLogger("zeroimpl")

_SAVE_FILE = re.compile(
    rf"(?={manifest.RANK_FILE}$)([0-9a-f]{{12}}).*"
    rf"|\.(?:{re.escape(manifest.NAME)}|deleting)\.([0-9a-f]{{12}})\.tmp"
)
_TEMPORARY_LATEST = re.compile(rf"\.{tags.LATEST}\.[0-9a-f]{{12}}\.tmp")


class Destination(NamedTuple):
    """Where a save goes, and the config's `checkpoint` block."""

    root: Path
    tag: str
    save_latest: bool
    settings: CheckpointConfig

    @property
    def directory(self) -> Path:
        return self.root / self.tag

    def create(self) -> None:
        """Create the tag's directory, and sync the parent of each directory that is new."""
        missing = [path for path in (self.directory, *self.directory.parents) if not path.exists()]
        os.makedirs(self.directory, exist_ok=True)
        for path in missing:
            sync_directory(path.parent)


class Publication:
    """Steps 2 to 5 on one rank, which does next to nothing unless it is a leader.

    Every rank calls `stage`, `confirm`, `commit` and `delete_old`, in this order.
    """

    def __init__(self, destination: Destination, rank: int) -> None:
        self._to, self._rank = destination, rank
        self._renames: dict[Path, Path] = {}
        """The temporary file for each final path, in the order of renaming."""
        self._leads = False

    def stage(self, listed: Manifest) -> None:
        """Step 2."""
        to, names = self._to, [file.name for file in listed.files]
        self._leads, save_id = self._is_leader(names), _save_id_of(names[0])
        if not self._leads:
            return
        text = manifest.encode(listed)
        self._stage(to.directory / manifest.NAME, _staged_manifest(to.directory, save_id), text)
        if _deletion_mark(to.directory, save_id).exists():
            raise _concurrent_save(to.directory)
        if to.save_latest:
            self._stage(latest := to.root / tags.LATEST, temporary_name(latest), to.tag.encode())

    def _stage(self, path: Path, temporary: Path, text: bytes) -> None:
        self._renames[path] = temporary
        with writing(path, len(text)):
            write_new(temporary, text)

    def confirm(self, own_file: Path) -> None:
        """After all leaders have staged, check this rank's file; see Note [Two jobs, one tag]."""
        if not own_file.exists():
            raise _concurrent_save(self._to.directory)

    def commit(self) -> None:
        """Steps 3 and 4."""
        for path, temporary in self._renames.items():
            with writing(path, 0):
                try:
                    os.replace(temporary, path)
                except FileNotFoundError:
                    raise _concurrent_save(path.parent) from None
                sync_directory(path.parent)

    def discard_temporaries(self) -> None:
        for temporary in self._renames.values():
            with suppress(OSError):
                os.unlink(temporary)

    def delete_old(self, listed: Manifest) -> None:
        """Step 5. The save has succeeded, so a file that cannot be deleted is only a warning."""
        if not self._leads:
            return
        try:
            _delete_unlisted(self._to.directory, keep=_save_id_of(listed.files[0].name))
            for name in filter(_TEMPORARY_LATEST.fullmatch, os.listdir(self._to.root)):
                (self._to.root / name).unlink(missing_ok=True)
            older, unfinished = self._expired(listed.progress.global_steps)
            for directory in (*older, *unfinished):
                if directory in older:  # the manifest goes first, so a crash leaves no broken tag
                    (directory / manifest.NAME).unlink(missing_ok=True)
                _delete_unlisted(directory)
                while directory != self._to.root and not os.listdir(directory):
                    os.rmdir(directory)
                    directory = directory.parent
        except (OSError, CheckpointError) as error:
            logger.warning("The checkpoint is saved, but an old one was not deleted: %s", error)

    def _is_leader(self, names: list[str]) -> bool:
        """Tell from the ranks' files whether this rank leads. Raise if a shared disk lacks one."""
        directory = self._to.directory
        if self._to.settings.use_node_local_storage:
            here = set(os.listdir(directory))
            return here.isdisjoint(names[: self._rank])
        for rank, name in enumerate(names if self._rank == 0 else ()):
            if not (directory / name).exists():
                raise CheckpointError(
                    f"Rank 0 does not find rank {rank}'s file in {directory}. Pass one directory "
                    "that all ranks share or, if each host has a disk of its own, set "
                    "checkpoint.use_node_local_storage. Or another job saves under the same tag."
                )
        return self._rank == 0

    def _expired(self, global_steps: int) -> tuple[list[Path], list[Path]]:
        """Return the tags that `keep_last` deletes, and the directories of unfinished saves.

        Only tags that differ from the new one in their digits alone are considered. One that has
        trained for more steps than the new one is spared, whenever it was saved, since this job may
        have started afresh by mistake.
        """
        to, keep = self._to, self._to.settings.keep_last
        if keep is None:
            return [], []
        spared = {to.directory.resolve()}
        if os.path.lexists(to.root / tags.LATEST):
            spared.add((to.root / tags.read_latest(to.root)).resolve())
        times, unfinished = {}, []
        for path in to.root.glob("/".join("*" for _ in Path(to.tag).parts)):
            if _tag_pattern(path) != _tag_pattern(to.directory) or path == to.directory:
                continue
            if not path.is_dir() or path.resolve() != to.root.resolve() / path.relative_to(to.root):
                continue  # no link is followed
            if (time := manifest.saved_at(path)) is not None:
                with suppress(CheckpointError):
                    if manifest.head(path).global_steps <= global_steps:
                        times[path] = time
            elif not os.path.lexists(path / manifest.NAME):
                unfinished.append(path)
        older = sorted(times, key=times.__getitem__, reverse=True)[keep - 1 :]
        older = [path for path in older if path.resolve() not in spared]
        return older, [path for path in unfinished if path.resolve() not in spared]


@contextmanager
def writing(path: Path, nbytes: int) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` with the file's name and a remedy."""
    try:
        yield
    except OSError as error:
        needs = f" It needs {nbytes:,} bytes." if nbytes else ""
        raise CheckpointError(
            f"{path} could not be written: {error.strerror or error}.{needs} Free space or repair "
            "the disk, or choose another directory, and save again."
        ) from error


def _tag_pattern(directory: Path) -> str:
    """Return a text that is equal for tags that differ only in their digits."""
    return re.sub(r"[0-9]+", "0", str(directory))


def _delete_unlisted(directory: Path, keep: str = "") -> None:
    """Delete the files of every save but the published one; see Note [Two jobs, one tag].

    Files that the script has put into the directory stay.
    """
    names = os.listdir(directory)
    for save_id in sorted(set(map(_save_id_of, names)) - {"", keep}):
        (mark := _deletion_mark(directory, save_id)).touch()
        _staged_manifest(directory, save_id).unlink(missing_ok=True)
        published = os.path.lexists(directory / manifest.NAME) and manifest.head(directory).save_id
        for name in names if published != save_id else ():
            if _save_id_of(name) == save_id and name != mark.name:
                (directory / name).unlink(missing_ok=True)
        mark.unlink(missing_ok=True)


def _save_id_of(name: str) -> str:
    """Return the id of the save to which a file belongs, or "" if it is not zeroimpl's."""
    found = _SAVE_FILE.fullmatch(name)
    return found[1] or found[2] if found else ""


def _staged_manifest(directory: Path, save_id: str) -> Path:
    return directory / f".{manifest.NAME}.{save_id}.tmp"


def _deletion_mark(directory: Path, save_id: str) -> Path:
    return directory / f".deleting.{save_id}.tmp"


def _concurrent_save(directory: Path) -> CheckpointError:
    return CheckpointError(
        f"Another job has saved to {directory} at the same time, and its save stands. Give each "
        "job a directory of its own."
    )

"""Turning the ranks' files into a checkpoint, so that a crash at any moment loses nothing.

    1. Each rank writes a file whose name no earlier save has used, and syncs it.
    2. A leader writes the manifest and `latest` under temporary names, and syncs them.
    3. It renames the manifest. From here on the tag is the new save; until here, the old one.
    4. It renames `latest`.
    5. It deletes what is no longer needed.

The ranks compare notes after each step. Rank 0 leads; with node-local storage, the first rank of
each disk does.

Note [Two jobs, one tag]
    Files that the manifest does not name may be left from a crash, or belong to a save that
    another job is about to publish. Shared disks have no dependable locks, so the order decides:

    to publish    write the temporary manifest, look for a mark, look for the files, rename
    to delete     leave a mark, delete the temporary manifest, read the manifest, delete the files

    However these interleave, either the other job's save fails, or its files are spared.

The saves of this process that are still being written, by whichever engine.
"""

import ctypes
import logging
import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from zeroimpl.checkpoint.contents import CheckpointError
from zeroimpl.checkpoint.format import manifest, tags
from zeroimpl.checkpoint.format.manifest import Manifest
from zeroimpl.checkpoint.paths import sync_directory, temporary_name, write_new
from zeroimpl.config.schema import CheckpointConfig

logger = logging.getLogger("zeroimpl")

_OF_A_SAVE = re.compile(
    rf"(?={manifest.RANK_FILE}$)([0-9a-f]{{12}}).*"
    rf"|\.(?:{re.escape(manifest.NAME)}|deleting)\.([0-9a-f]{{12}})\.tmp"
)
_TEMPORARY_LATEST = re.compile(rf"\.{tags.LATEST}\.[0-9a-f]{{12}}\.tmp")


@dataclass
class Destination:
    root: Path
    tag: str
    save_latest: bool
    settings: CheckpointConfig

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
        to, names = self._to, [file.name for file in listed.files]
        self._leads, save_id = self._is_leader(names), _save_of(names[0])
        if not self._leads:
            return
        text = manifest.encode(listed)
        self._stage(to.directory / manifest.NAME, _staged_manifest(to.directory, save_id), text)
        if _mark(to.directory, save_id).exists():
            raise _overtaken(to.directory)
        if to.save_latest:
            self._stage(latest := to.root / tags.LATEST, temporary_name(latest), to.tag.encode())

    def _stage(self, path: Path, temporary: Path, text: bytes) -> None:
        self._renames[path] = temporary
        with writing(path, len(text)):
            write_new(temporary, text)

    def confirm(self, own_file: Path) -> None:
        """Once all leaders have staged, each rank looks for its file: Note [Two jobs, one tag]."""
        if not own_file.exists():
            raise _overtaken(self._to.directory)

    def commit(self) -> None:
        for path, temporary in self._renames.items():
            with writing(path, 0):
                try:
                    os.replace(temporary, path)
                except FileNotFoundError:
                    raise _overtaken(path.parent) from None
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
            _delete_unlisted(self._to.directory, but=_save_of(listed.files[0].name))
            for name in filter(_TEMPORARY_LATEST.fullmatch, os.listdir(self._to.root)):
                (self._to.root / name).unlink(missing_ok=True)
            older, remains = self._expired(listed.progress.global_steps)
            for directory in (*older, *remains):
                if directory in older:  # first, so that no half of a save passes for one
                    (directory / manifest.NAME).unlink(missing_ok=True)
                _delete_unlisted(directory)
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
                    "checkpoint.use_node_local_storage. Or another job saves under the same tag."
                )
        return self._rank == 0

    def _expired(self, global_steps: int) -> tuple[list[Path], list[Path]]:
        """List the older tags of this series, and the remains of saves that were cut off.

        A checkpoint that has trained for more steps than this one is not older, whenever it was
        saved: the job may have started afresh by mistake.
        """
        to, keep = self._to, self._to.settings.keep_last
        if keep is None:
            return [], []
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
                with suppress(CheckpointError):
                    if manifest.head(path).global_steps <= global_steps:
                        times[path] = time
            elif not os.path.lexists(path / manifest.NAME):
                remains.append(path)
        older = sorted(times, key=times.__getitem__, reverse=True)[keep - 1 :]
        older = [path for path in older if path.resolve() not in spared]
        return older, [path for path in remains if path.resolve() not in spared]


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


def _delete_unlisted(directory: Path, but: str = "") -> None:
    """Delete the files of every save that is not the manifest's: see Note [Two jobs, one tag].

    Whatever else the script has put there stays.
    """
    names = os.listdir(directory)
    for save_id in sorted(set(map(_save_of, names)) - {"", but}):
        (mark := _mark(directory, save_id)).touch()
        _staged_manifest(directory, save_id).unlink(missing_ok=True)
        published = os.path.lexists(directory / manifest.NAME) and manifest.head(directory).save_id
        for name in names if published != save_id else ():
            if _save_of(name) == save_id and name != mark.name:
                (directory / name).unlink(missing_ok=True)
        mark.unlink(missing_ok=True)


def _save_of(name: str) -> str:
    """Return the id of the save to which a file belongs, or "" if it is not zeroimpl's."""
    found = _OF_A_SAVE.fullmatch(name)
    return found[1] or found[2] if found else ""


def _staged_manifest(directory: Path, save_id: str) -> Path:
    return directory / f".{manifest.NAME}.{save_id}.tmp"


def _mark(directory: Path, save_id: str) -> Path:
    return directory / f".deleting.{save_id}.tmp"


def _overtaken(directory: Path) -> CheckpointError:
    return CheckpointError(
        f"Another job has saved to {directory} at the same time, and its save stands. Give each "
        "job a directory of its own."
    )


_roots: WeakKeyDictionary[threading.Thread, Path] = WeakKeyDictionary()


def start(finish: Callable[[], None], root: Path) -> threading.Thread:
    """The thread is no daemon, so the interpreter waits for it."""
    thread = threading.Thread(target=finish, name="zeroimpl save", daemon=False)
    thread.start()
    _roots[thread] = root.resolve()
    return thread


def wait_for_saves(directory: Path) -> None:
    """Before a directory is read or written, let the saves into it end."""
    for thread, root in list(_roots.items()):
        if directory.resolve().is_relative_to(root):
            thread.join()


def fail_at_exit(unless: threading.Event) -> None:
    """Give the process an exit status of 1, unless the event is set before the script ends.

    A scheduler that saw 0 would take the job's last checkpoint to exist.
    """

    def watch() -> None:
        while threading.main_thread().is_alive() and not unless.wait(0.1):
            pass
        if unless.is_set():
            return
        logger.error("The last save has failed, so this process exits with status 1.")
        if multiprocessing.parent_process() is not None:  # it may end with no exit handlers
            sys.stdout.flush()
            os._exit(1)
        # Python's own exit handlers cannot change the status. One of C's runs after them all.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    try:
        threading.Thread(target=watch, name="zeroimpl failed save", daemon=False).start()
    except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread once the script has ended
        watch()

"""File operations: reading without following links out of a directory, and durable writing."""

import errno
import os
import secrets
import stat
from pathlib import Path

from zeroimpl.checkpoint.contents import CheckpointError


def open_inside(directory: Path, name: str) -> int:
    """Return a descriptor for reading a regular file, whose real path is inside `directory`."""
    path = directory / name
    try:
        if not path.resolve().is_relative_to(directory.resolve()):
            raise CheckpointError(
                f"{path} leads out of the checkpoint's directory, and is not followed. If it is a "
                "link of your own, copy the checkpoint with `cp -rL`."
            )
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a named pipe would block
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Restore it, or load an older tag.") from None
    except CheckpointError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be opened: {error}") from error
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise CheckpointError(f"{path} is not a regular file. Restore it, or load an older tag.")
    return descriptor


def read_exactly(descriptor: int, into: memoryview, offset: int, path: Path) -> None:
    done = 0
    while done < len(into):
        try:
            count = os.preadv(descriptor, [into[done:]], offset + done)
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
        if not count:
            raise damaged(path, f"it ends before byte {offset + len(into):,}")
        done += count


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


def temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")


def write_new(path: Path, data: bytes) -> None:
    """Create a file that must not exist yet, and sync its contents to the disk."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        write_all(descriptor, memoryview(data), 0)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_directory(directory: Path) -> None:
    """Make the names in a directory survive a power cut."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some network mounts cannot
            raise
    finally:
        os.close(descriptor)


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {how}. Restore it, or load an older tag.")

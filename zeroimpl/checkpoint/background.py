"""The saves of this process that are still being written, by whichever engine."""

import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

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

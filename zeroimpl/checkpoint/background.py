"""The saves of this process that are still being written, by whichever engine."""

import ctypes
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

logger = logging.getLogger("zeroimpl")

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

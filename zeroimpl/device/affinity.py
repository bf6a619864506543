"""Setting the CPUs on which threads run. Only Linux can; elsewhere nothing here has an effect.

An affinity mask belongs to one thread, and a new thread or process starts with its creator's. So a
mask on the training thread spreads to torch's thread pool, to autograd's threads and to DataLoader
workers. `Binding` is the only thing that sets one, and it follows the mask to those places.
"""

import ctypes
import os
import threading
from contextlib import suppress
from typing import ClassVar

import psutil
import torch

Cpus = frozenset[int]
"""Logical CPUs, by Linux's numbers. With SMT, a physical core has several."""


def cpus_of(thread: int = 0) -> Cpus | None:
    """Return the mask of a thread, by its native ID. 0 is the calling thread."""
    with suppress(AttributeError, OSError):
        return frozenset(os.sched_getaffinity(thread))
    return None


def set_cpus(cpus: Cpus | None, thread: int = 0) -> None:
    """Set a thread's mask, unless the thread has ended or the job has lost those CPUs."""
    if cpus:
        with suppress(AttributeError, OSError):
            os.sched_setaffinity(thread, cpus)


def allowed_cpus() -> Cpus | None:
    """Return the calling thread's mask, as it would be without a `Binding`."""
    return Binding.current.original if Binding.current else cpus_of()


def touch_pages_from(cpus: Cpus, pages: torch.Tensor) -> None:
    """Zero fresh pages on a thread that runs on `cpus`, so that Linux takes them from that node.

    Unlike `mbind`, this needs no privilege in a container, and yields to `numactl`'s policy.
    """

    def touch() -> None:
        set_cpus(cpus)
        ctypes.memset(pages.data_ptr(), 0, pages.nbytes)

    thread = threading.Thread(target=touch, name="zeroimpl-first-touch")
    thread.start()
    thread.join()


class Binding:
    """Confines the calling thread to `main`, and all others to `process`, until `release`.

    Either may be None. Meanwhile torch has at most as many threads as the calling thread has CPUs,
    and a forked process, such as a DataLoader worker, is not confined to `main`. If several engines
    ask for a binding, the first one's holds until all have released it.
    """

    current: ClassVar["Binding | None"] = None

    def __init__(self, main: Cpus | None, process: Cpus | None) -> None:
        self.original, self._holders = cpus_of(), 0
        self.for_others = process or self.original
        """The mask for threads and processes that are not to compete with the training thread."""
        self._ours, self._torch_threads = {main, process} - {None}, torch.get_num_threads()
        self._before = {thread: cpus_of(thread) for thread in _threads()}
        for thread in self._before:
            set_cpus(process, thread)
        set_cpus(main)
        self._fewer_threads = min(self._torch_threads, len(main or process or ()))
        if self._fewer_threads < self._torch_threads:
            torch.set_num_threads(self._fewer_threads)

    @classmethod
    def hold(cls, main: Cpus | None, process: Cpus | None) -> "Binding | None":
        if not (main or process):
            return None
        cls.current = cls.current or cls(main, process)
        cls.current._holders += 1
        return cls.current

    def release(self) -> None:
        """Undo the binding, also for threads that have inherited it, but not the script's own."""
        self._holders -= 1
        if self._holders or Binding.current is not self:
            return
        Binding.current = None
        for thread in _threads():
            if cpus_of(thread) in self._ours:
                set_cpus(self._before.get(thread, self.original), thread)
        if torch.get_num_threads() == self._fewer_threads < self._torch_threads:
            torch.set_num_threads(self._torch_threads)


def leave_training_cpus() -> None:
    """Free a new thread or process from the mask that a `Binding` has given its creator."""
    if Binding.current is not None:
        set_cpus(Binding.current.for_others)


def _threads() -> list[int]:
    with suppress(psutil.Error, OSError):
        return [thread.id for thread in psutil.Process().threads()]
    return [threading.get_native_id()]


def _in_forked_child() -> None:
    leave_training_cpus()
    Binding.current = None


os.register_at_fork(after_in_child=_in_forked_child)

"""`Worker`: a host thread that works beside the training thread, for as long as there is work."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from zeroimpl.device.affinity import Cpus, cpus_of, leave_training_cpus, set_cpus


class Task:
    """Something that a `Worker` does, and that other threads can wait for."""

    done = False


class _ThreadState(threading.local):
    inherited: Cpus | None = None
    """The mask that the thread began with. None on other threads, and where there are no masks."""
    pinned: Cpus | None = None


class Worker:
    """Calls `advance` on a thread until that returns False, and again after each `changing`.

    The owner keeps the queue of tasks. `advance` does a short piece of one, calls `finish` if that
    was its last, and must not raise. The thread exists only while there is work, so it keeps
    nothing alive, and the process does not exit in the middle of a task.
    """

    def __init__(self, advance: Callable[[], bool], when_idle: Callable[[], None]) -> None:
        """`when_idle` is the last thing that the thread does. Another may have started by then."""
        self._advance, self._when_idle = advance, when_idle
        self.lock = threading.Condition()
        """Guards the owner's queue."""
        self._running = self._has_news = False
        self._thread = _ThreadState()
        _workers.add(self)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock while the training thread changes the queue, and then start the thread."""
        with self.lock:
            self._has_news = True
            yield
            self._wake()

    def move_to(self, cpus: Cpus | None) -> None:
        """Pin the worker's thread, from within `advance`. None gives it its first mask back."""
        thread = self._thread
        if thread.inherited is not None and cpus != thread.pinned:
            set_cpus(cpus or thread.inherited)
            thread.pinned = cpus

    def finish(self, task: Task) -> None:
        with self.lock:
            task.done = True
            self.lock.notify_all()

    def wait(self, task: Task) -> None:
        if not task.done:
            with self.lock:
                self.lock.wait_for(lambda: task.done)

    def wait_until_idle(self) -> None:
        with self.lock:
            self._wake()
            self.lock.wait_for(lambda: not (self._running or self._has_news))

    def _wake(self) -> None:
        """Ctrl-C can come before or after a start, so the thread itself records that it runs."""
        if self._has_news and not self._running:
            threading.Thread(target=self._run, name="zeroimpl-update").start()

    def _run(self) -> None:
        with self.lock:
            if self._running or not self._has_news:
                return  # another thread has come first
            self._running = True
        leave_training_cpus()
        self._thread.inherited = cpus_of()
        while self._take_news():
            while self._advance():
                pass
        self.move_to(None)  # `when_idle` may start threads, which outlive this one
        self._when_idle()

    def _take_news(self) -> bool:
        with self.lock:
            news, self._has_news = self._has_news, False
            self._running = news
            self.lock.notify_all()
            return news


_workers = weakref.WeakSet[Worker]()


def wait_for_all_workers() -> None:
    for worker in list(_workers):
        worker.wait_until_idle()


# A child has no worker, so it would see half-written state, and locks that stay taken.
os.register_at_fork(before=wait_for_all_workers, after_in_child=_workers.clear)

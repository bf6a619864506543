"""The worker has one thread at a time, wherever Ctrl-C finds the training thread."""

import threading
import time
from unittest import mock

import pytest

from zeroimpl.device.worker import Worker


@pytest.mark.parametrize("has_started", [False, True])
def test_an_interrupted_start_leaves_one_thread_that_does_all_the_work(has_started):
    tasks, threads, start = [], [], threading.Thread.start

    def advance():
        if tasks:
            tasks.pop()
            threads.append(threading.current_thread())
            time.sleep(0.02)
        return bool(tasks)

    def interrupted(thread):
        if has_started:
            start(thread)
        raise KeyboardInterrupt

    worker, ctrl_c = Worker(advance, lambda: None), pytest.raises(KeyboardInterrupt)
    with mock.patch.object(threading.Thread, "start", interrupted), ctrl_c, worker.changing():
        tasks += [1, 2]
    if has_started:
        with worker.changing():
            tasks += [3, 4]
    worker.wait_until_idle()
    assert not tasks and threads[0] is threads[1]

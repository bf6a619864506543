"""The queue of deferred gathers, with no ranks and no worker."""

from unittest import mock

from zeroimpl.distributed.collectives import Transfer
from zeroimpl.schedule.deferred import DeferredGathers


def test_a_worker_that_wakes_a_step_late_leaves_that_steps_gathers_alone():
    queue, launched = DeferredGathers(lambda finished: finished, has_peers=False), []

    def add(name, is_over):
        update = mock.Mock(is_over=lambda: is_over)
        queue.add(update, lambda: launched.append(name) or Transfer(), prefetches=False)

    def sleep_through_a_step(_):
        queue.launch_all()
        add("next", is_over=False)
        return False

    add("first", is_over=True)
    with mock.patch.object(queue._is_empty, "wait", sleep_through_a_step):
        queue.launch_if_abandoned()
    assert launched == ["first"]

"""The tree of sockets, with threads as its ranks."""

import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from zeroimpl.distributed import network
from zeroimpl.distributed.tally import by_rank, take_tally
from zeroimpl.distributed.tree import Tree, TreeError, UnreachableError, children_of

TIMEOUT = 60


def joined(parts):
    return [item for part in parts for item in part]


@contextmanager
def trees(size, store=None):
    store = store or dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        made = list(pool.map(lambda rank: Tree(store, rank, size, TIMEOUT), range(size)))
        try:
            yield made, pool
        finally:
            for tree in made:
                tree.disconnect()
    for tree in made:
        tree.close()


@pytest.mark.parametrize("size", [1, 2, 5, 17, 64, 1000, 4096, 100_000])
def test_the_tree_holds_each_rank_once_in_order_and_is_shallow(size):
    def walk(rank, depth):
        yield rank, depth
        for child in children_of(rank, size):
            yield from walk(child, depth + 1)

    ranks, depths = zip(*walk(0, 0), strict=True)
    assert ranks == tuple(range(size))
    assert 4 ** (max(depths) - 1) < size


@pytest.mark.parametrize("size", [2, 7, 22])
def test_all_ranks_get_all_messages_whatever_their_size(size):
    def program(rank):
        def all_reduce(value, combine):
            return made[rank].reduce(value, combine, TIMEOUT)

        small = take_tally(rank // 3, all_reduce)
        large = by_rank(take_tally(bytes([rank]) * 300_000 * (rank % 4), all_reduce))
        return small, list(map(len, large)), made[rank].reduce([rank], joined, TIMEOUT, False)

    with trees(size) as (made, pool):
        tallies, lengths, collected = zip(*pool.map(program, range(size)), strict=True)
    expected = [(first // 3, min(3, size - first)) for first in range(0, size, 3)]
    assert list(tallies) == [expected] * size
    assert list(lengths) == [[300_000 * (rank % 4) for rank in range(size)]] * size
    assert list(collected) == [list(range(size))] + [None] * (size - 1)


@pytest.mark.parametrize("leaver", [0, 4, 21])
def test_a_rank_that_leaves_ends_every_wait_even_past_a_busy_rank(leaver):
    def wait(rank):
        with pytest.raises(TreeError, match="closed"):
            made[rank].reduce([], joined, TIMEOUT)
        made[rank].disconnect()

    with trees(22) as (made, pool):
        busy = 16
        waits = [pool.submit(wait, rank) for rank in range(22) if rank not in (leaver, busy)]
        assert not made[busy].propagate_disconnect()
        made[leaver].close()
        while not made[busy].propagate_disconnect():  # as its watchdog would
            time.sleep(0.01)
        for done in waits:
            done.result()


def test_a_rank_may_leave_straight_after_the_last_round():
    def program(rank):
        result = made[rank].reduce([bytes(100_000)], joined, TIMEOUT)
        made[rank].disconnect()
        return len(result)

    for _ in range(5):
        with trees(18) as (made, pool):
            assert list(pool.map(program, range(18))) == [18] * 18


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("handler", ["raises", "votes"])
def test_a_signal_in_a_round_leaves_the_ranks_in_step(rank, handler):
    def peer():
        arrived.wait()
        return [made[1 - rank].reduce([name], joined, TIMEOUT) for name in "ab"]

    def handle(*_):
        arrived.set()
        if handler == "raises":
            raise KeyboardInterrupt
        results.append(made[rank].reduce(["b"], joined, TIMEOUT))

    arrived, results, before = threading.Event(), [], signal.signal(signal.SIGALRM, handle)
    with trees(2) as (made, pool):
        theirs = pool.submit(peer)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            assert made[rank].reduce(["a"], joined, TIMEOUT) == ["a", "a"]
        except KeyboardInterrupt:
            results.append(made[rank].reduce(["b"], joined, TIMEOUT))
        finally:
            signal.signal(signal.SIGALRM, before)
        assert theirs.result() == [["a", "a"], *results] == [["a", "a"], ["b", "b"]]


def test_a_peer_that_does_not_come_is_a_timeout():
    with trees(2) as (made, _), pytest.raises(TreeError, match="in time"):
        made[1].reduce([], joined, 0.05)


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def test_the_port_is_on_the_loopback_needs_a_token_and_closes():
    store, before = dist.HashStore(), listening()
    store.set("host 1", network.host_identity())
    with ThreadPoolExecutor(1) as pool:
        root = pool.submit(Tree, store, 0, 2, TIMEOUT)
        address, port, _ = json.loads(store.get("parent 1"))
        assert listening() - before == {("127.0.0.1", port)}
        silent, wrong = (socket.create_connection((address, port), TIMEOUT) for _ in range(2))
        with silent, wrong:
            wrong.sendall(bytes(16))
            assert wrong.recv(1) == b""
            child = Tree(store, 1, 2, TIMEOUT)
            assert silent.recv(1) == b""
        theirs = pool.submit(root.result().reduce, [0], joined, TIMEOUT)
        assert child.reduce([1], joined, TIMEOUT) == theirs.result() == [0, 1]
    assert listening() == before
    child.close()
    root.result().close()


def test_a_parent_of_another_host_listens_where_that_can_reach_it():
    store = dist.HashStore()
    store.set("host 1", "elsewhere")
    second_address = mock.patch.object(network, "own_address", return_value="127.0.0.2")
    with second_address, pytest.raises(TreeError, match="in time"):
        Tree(store, 0, 2, 0.05)
    assert json.loads(store.get("parent 1"))[0] == "127.0.0.2"
    with pytest.raises(UnreachableError, match=r"at 127\.0\.0\.2.*set GLOO_SOCKET_IFNAME"):
        Tree(store, 1, 2, TIMEOUT)

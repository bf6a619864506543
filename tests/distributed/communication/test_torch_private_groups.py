"""What zeroimpl assumes of torch's private calls on process groups."""

from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import on_ranks

from zeroimpl import torch_private as private


@on_ranks(2)
def test_a_groups_timeouts_and_collectives():
    group = dist.new_group(timeout=timedelta(hours=3))
    assert set(private.backend_timeouts(group)) == {timedelta(hours=3)}
    before = private.count_collectives("ProcessGroupGloo")
    dist.all_reduce(torch.ones(1), group=group)
    assert private.count_collectives("ProcessGroupGloo") == before + 1
    assert private.count_collectives("ProcessGroupNCCL") == 0


@on_ranks(2)
def test_group_store():
    store = private.group_store(dist.group.WORLD)
    store.set(f"from {dist.get_rank()}", "hello")
    assert store.get(f"from {1 - dist.get_rank()}") == b"hello"

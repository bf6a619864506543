"""Collectives on flat buffers."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

from zeroimpl.device.device import Device
from zeroimpl.distributed.collectives import StockCollectives
from zeroimpl.distributed.cpu.direct import DirectCollectives
from zeroimpl.schedule.passes import passes_for
from zeroimpl.torch_private import storage_users


@pytest.mark.parametrize("stock", [False, True])
@on_ranks(3)
def test_nothing_points_into_a_buffer_after_the_wait(stock):
    """A stray reference would look like a user's view. gloo's thread leaves one in 10% of calls."""
    control = passes_for(dist.group.WORLD, 60).control
    group = (StockCollectives if stock else DirectCollectives)(control, Device(torch.device("cpu")))
    full, scratch = torch.zeros(96), torch.zeros(64)
    launches = {
        "broadcast": lambda: group.broadcast(full, 0),
        "all-reduce": lambda: group.all_reduce(full),
        "all-gather": lambda: group.all_gather(full),
        "all-to-all": lambda: group.all_to_all(torch.zeros(96), full),
        "reduce-scatter": lambda: group.reduce_scatter(full, scratch),
    }
    alone = storage_users(full.untyped_storage())
    for name, launch in launches.items():
        for _ in range(150):
            launch().wait()
            assert storage_users(full.untyped_storage()) == alone, name

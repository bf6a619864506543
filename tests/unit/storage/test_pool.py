"""The buffer pool."""

import pytest
import torch

from zeroimpl.device.device import Device
from zeroimpl.storage.pool import (
    LARGE_BLOCK,
    MAX_IDLE_TAKES,
    MAX_SPARE_BLOCKS,
    SPARE_FACTOR,
    BufferPool,
)


def pool():
    return BufferPool(Device(torch.device("cpu")))


def test_a_block_is_reused_only_when_nothing_points_into_it():
    buffers = pool()
    first = buffers.take(100, torch.float32)
    address, view = first.data_ptr(), first[5:7]
    buffers.give(first)
    del first
    assert buffers.take(100, torch.float32).data_ptr() != address
    del view
    assert buffers.take(150, torch.bfloat16).data_ptr() == address
    assert buffers.bytes == 800


def test_spare_blocks_are_bounded():
    for numels, limit in [([100] * 40, SPARE_FACTOR * 100), ([10**4] + [1] * 40, MAX_SPARE_BLOCKS)]:
        buffers = pool()
        for buffer in [buffers.take(numel, torch.uint8) for numel in numels]:
            buffers.give(buffer)
        assert (buffers.bytes, buffers.peak_bytes) == (limit, sum(numels))


@pytest.mark.parametrize("lean", [True, False])
def test_a_lean_pool_frees_a_large_block_that_is_not_used(lean):
    buffers = pool()
    buffers.lean = lean
    for numel in [LARGE_BLOCK] + [10] * MAX_IDLE_TAKES:
        buffers.give(buffers.take(numel, torch.uint8))
    assert buffers.bytes == LARGE_BLOCK + 10
    buffers.take(10, torch.uint8)
    assert buffers.bytes == (10 if lean else LARGE_BLOCK + 10)


def test_a_buffer_taken_in_inference_mode_serves_for_training():
    with torch.inference_mode():
        buffer = pool().take(4, torch.float32)
    assert not buffer.is_inference()

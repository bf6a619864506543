"""The buffer pool."""

import pytest
import torch
from models import square_loss, stack
from oracle import Twins, config
from ranks import on_ranks

from zeroimpl.device.device import Device
from zeroimpl.storage.pool import LARGE, PATIENCE, SPARE_BLOCKS, SPARE_FACTOR, BufferPool


def pool():
    return BufferPool(Device(torch.device("cpu")))


def test_a_block_is_lent_again_only_when_nothing_points_into_it():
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
    for numels, limit in [([100] * 40, SPARE_FACTOR * 100), ([10**4] + [1] * 40, SPARE_BLOCKS)]:
        buffers = pool()
        for buffer in [buffers.take(numel, torch.uint8) for numel in numels]:
            buffers.give(buffer)
        assert (buffers.bytes, buffers.peak_bytes) == (limit, sum(numels))


@pytest.mark.parametrize("lean", [True, False])
def test_a_lean_pool_frees_a_large_block_that_lies_idle(lean):
    buffers = pool()
    buffers.lean = lean
    for numel in [LARGE] + [10] * PATIENCE:
        buffers.give(buffers.take(numel, torch.uint8))
    assert buffers.bytes == LARGE + 10
    buffers.take(10, torch.uint8)
    assert buffers.bytes == (10 if lean else LARGE + 10)


def test_a_buffer_taken_in_inference_mode_serves_for_training():
    with torch.inference_mode():
        buffer = pool().take(4, torch.float32)
    assert not buffer.is_inference()


@on_ranks(2)
def test_a_frozen_weight_that_backward_has_read_keeps_its_block():
    """Autograd hands such a weight out as it comes from the unpack hook."""
    model = stack(6).requires_grad_(False)
    model[0].requires_grad_(True)
    expected, kept = model[5].down.weight.t().clone(), []

    def keep(module, args, output):
        output.grad_fn.register_prehook(lambda _: kept.append(output.grad_fn._saved_mat2))

    twins = Twins(model, config(3))
    model[5].down.register_forward_hook(keep)
    for step in range(3):
        twins.engine.backward(square_loss(twins.engine, twins.rank, step))
        twins.engine.step()
    assert len(kept) == 3 and all(torch.equal(weight, expected) for weight in kept)

"""Measured in fresh processes: a rank needs its shard and the largest module, and no more."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks.tools.init_memory import MIB, Size, measure, measure_quantized, model_bytes

SIZE, RANKS = Size(layers=8, width=1024), 2
SLACK = 6 * MIB
"""For Python's objects, the transport's buffers and partly used pages."""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")


@pytest.mark.parametrize("way", ["Init", "Init, bf16", "load_safetensors"])
def test_peak_is_a_shard_and_the_largest_module(way):
    total, largest = model_bytes(SIZE)
    shard, block = total / RANKS, total / SIZE.layers
    peaks = measure(way, SIZE, RANKS)
    assert shard - SLACK <= peaks.built <= shard + largest + SLACK
    # The engine assembles a block beside its new shard, from one gathered parameter at a time.
    assert peaks.handed_over <= shard + block + block / RANKS + largest + SLACK


def test_a_4_bit_base_needs_its_share_and_two_unquantized_blocks():
    pytest.importorskip("bitsandbytes")
    ways = ["from_pretrained in Init", "load_safetensors, to 4 bits"]
    # In a new process, whose fork server imports Transformers for all ranks. Ours has not.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        size = Size(layers=3, width=1024)
        packed, block, peaks = pool.submit(measure_quantized, ways, size, ranks=4).result()
    for way in ways:
        assert packed / 4 - SLACK <= peaks[way].built <= packed / 4 + 2 * block, way

"""The block codec, and the config keys and traffic of ZeRO++, without any ranks."""

import math

import pytest
import torch
from clusters import GRADIENTS, HIERARCHICAL, HYBRID, SECONDARY, WEIGHTS, config, rounded
from oracle import batch

from zeroimpl import ConfigWarning
from zeroimpl.config import load_config
from zeroimpl.distributed.codecs import BlockCodec
from zeroimpl.distributed.topology import Topology


def through(codec, values):
    packet, out = (
        torch.empty(codec.nbytes(len(values)), dtype=torch.uint8),
        torch.empty_like(values),
    )
    codec.encode(values, packet)
    codec.decode(packet, out)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("bits", [8, 4])
def test_codec(bits, dtype):
    blocks = 5003  # more than one chunk
    values = batch(0, 0, blocks, 64) * 10 ** (4 * torch.rand(blocks, 1) - 2)
    values[7] = 0
    values = values.to(dtype).flatten()
    before, out = values.clone(), through(BlockCodec(bits), values)
    assert torch.equal(values, before) and torch.equal(out, rounded(values, bits))
    errors, largest = ((t.float().view(-1, 64).abs().amax(1)) for t in (out - values, values))
    assert (errors <= largest * (0.5 / (2 ** (bits - 1) - 1) + 2**-7)).all()
    assert BlockCodec(bits).nbytes(640) == 640 * bits // 8 + 20


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("bits", [8, 4])
def test_what_is_not_finite_survives_in_its_block(bits, bad):
    values = batch(0, 0, 192)
    values[70] = bad
    assert through(BlockCodec(bits), values).isfinite().view(3, 64).all(1).tolist() == [1, 0, 1]


@pytest.mark.parametrize("shard_size", [1, 2, 8, 16, 128])
@pytest.mark.parametrize("ring", [False, True])
def test_quantizing_gradients_never_adds_traffic_between_nodes(shard_size, ring):
    def leaving_a_node(zero):
        settings = load_config(config(2, zero | {"mics_shard_size": shard_size}, per_node=8))
        topologies = (Topology(settings, rank, [0] * 128, ring) for rank in range(8))
        return sum(topology.reduce(2**20, 2, True, True).internode for topology in topologies)

    assert leaving_a_node(GRADIENTS) < 0.42 * leaving_a_node({})


@pytest.mark.parametrize(
    ("block", "beta"), [({}, 0.8), (True, 0.8), ({"err_beta": 0}, 0), (False, None)]
)
def test_error_feedback_is_on_by_being_there(block, beta):
    zero = load_config(config(3, GRADIENTS | {"zeropp_loco_param": block})).zero_optimization
    assert getattr(zero.zeropp_loco_param, "err_beta", None) == beta


@pytest.mark.parametrize(
    ("stage", "zero"),
    [(2, WEIGHTS), (1, SECONDARY), (0, HYBRID), (0, HIERARCHICAL), (3, {"zeropp_loco_param": {}})],
)
def test_a_key_that_cannot_act_says_so(stage, zero):
    with pytest.warns(ConfigWarning, match=f"{next(iter(zero))}: has no effect"):
        load_config(config(stage, zero))

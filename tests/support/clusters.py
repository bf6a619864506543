"""Configs and helpers for ranks that pretend to be on several nodes, by default two on each."""

import oracle
import torch.nn.functional as F

HYBRID = {"mics_shard_size": 2}
HIERARCHICAL = {"mics_hierarchical_params_gather": True}
SECONDARY = {"zero_hpz_partition_size": 2}
WEIGHTS = {"zero_quantized_weights": True}
GRADIENTS = {"zero_quantized_gradients": True}
FEEDBACK = GRADIENTS | {"zeropp_loco_param": {"err_beta": 0.5}}
ZEROPP = SECONDARY | WEIGHTS | GRADIENTS


def config(stage, zero, precision="fp32", per_node=2, own=None, **top):
    own = {"ranks_per_node": per_node, **(own or {})}
    return oracle.config(stage, precision, zero=zero, own=own, **top)


def traffic(engine, action):
    """Run `action`, and return what it has added to each of the engine's byte counters."""
    before = vars(engine.stats())
    action()
    added = {k: v - before[k] for k, v in vars(engine.stats()).items() if k.endswith("_bytes")}
    added["disk_read_bytes"] += added.pop("forwarded_bytes")  # timing decides which of the two
    return added


def rounded(tensor, bits):
    """Round like the built-in codec: in blocks of 64, to multiples of a bfloat16 step."""
    flat, largest = tensor.detach().float().flatten(), 2 ** (bits - 1) - 1
    blocks = F.pad(flat, (0, -len(flat) % 64)).view(-1, 64)
    steps = (blocks.abs().amax(1, keepdim=True) / largest).bfloat16().float()
    codes = (blocks / steps).nan_to_num().round().clamp(-largest, largest)
    return (codes * steps).flatten()[: len(flat)].view(tensor.shape).to(tensor.dtype)

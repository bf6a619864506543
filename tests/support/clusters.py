"""Settings for ranks that are taken to be on nodes, two on each unless a test says otherwise."""

import oracle

HYBRID = {"mics_shard_size": 2}
TWO_HOPS = {"mics_hierarchical_params_gather": True}
SECONDARY = {"zero_hpz_partition_size": 2}
WEIGHTS = {"zero_quantized_weights": True}
GRADIENTS = {"zero_quantized_gradients": True}
FEEDBACK = GRADIENTS | {"zeropp_loco_param": {"err_beta": 0.5}}
ZEROPP = SECONDARY | WEIGHTS | GRADIENTS


def config(stage, zero, precision="fp32", per_node=2, own=None, **top):
    own = {"ranks_per_node": per_node, **(own or {})}
    return oracle.config(stage, precision, zero=zero, own=own, **top)


def traffic(engine, action):
    """What an action adds to each counter of bytes."""
    before = vars(engine.stats())
    action()
    return {k: v - before[k] for k, v in vars(engine.stats()).items() if k.endswith("_bytes")}

"""DeepSpeed's formulas for its memory needs. To estimate zeroimpl's, use `zeroimpl estimate`.

The results match DeepSpeed's to the byte, so the order of the floating-point operations matters.
"""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

_DEVICES = {True: "cpu ", False: "none"}


def estimate_zero2_model_states_mem_needs(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int]:
    """Return the bytes of host memory on each node, and those on each GPU."""
    gpus = _count_gpus(num_gpus_per_node, num_nodes)
    if cpu_offload:
        host, sharded = total_params * max(4 * gpus, 16), 0
    else:
        host, sharded = total_params * 4 * num_gpus_per_node, int(18 * total_params / gpus)
    return int(host * additional_buffer_factor), int(2 * total_params + sharded)


def estimate_zero3_model_states_mem_needs(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    cpu_offload_params: bool = True,
    zero_init: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int, float]:
    """Return the bytes of host memory on each node, those on each GPU, and the largest layer's."""
    gpus, share = _count_gpus(num_gpus_per_node, num_nodes), 1 / num_nodes
    offloaded = (18 if cpu_offload_params else 16) if cpu_offload else 0  # of 18 bytes a parameter
    if not offloaded:
        host = (largest_layer_params if zero_init else total_params) * 4 * num_gpus_per_node
    elif zero_init:
        host = total_params * offloaded * share
    else:
        host = total_params * max(4 * num_gpus_per_node, offloaded * share)
    layer, sharded = 4 * largest_layer_params, int((18 - offloaded) * total_params / gpus)
    return int(host * additional_buffer_factor), int(layer + sharded), layer


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print the estimates with and without offload."""
    cluster, rows = (num_gpus_per_node, num_nodes), {}
    for offload in (True, False):
        rows[f"offload_optimizer={_DEVICES[offload]}"] = estimate_zero2_model_states_mem_needs(
            total_params, *cluster, offload, additional_buffer_factor
        )
    _print(f"stage 2, for {int(total_params / 1e6)}M parameters", *cluster, rows)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print the estimates for each kind of offload, with and without `zero.Init`."""
    sizes, cluster, rows = (total_params, largest_layer_params), (num_gpus_per_node, num_nodes), {}
    for optimizer, weights in ((True, True), (True, False), (False, False)):
        stores = f"offload_param={_DEVICES[weights]}, offload_optimizer={_DEVICES[optimizer]}"
        for init in (True, False):
            rows[f"{stores}, zero_init={init:d}"] = estimate_zero3_model_states_mem_needs(
                *sizes, *cluster, optimizer, weights, init, additional_buffer_factor
            )[:2]
    total, layer = (f"{int(size / 1e6)}M" for size in sizes)
    _print(f"stage 3, for {total} parameters ({layer} in the largest layer)", *cluster, rows)


def estimate_zero2_model_states_mem_needs_all_live(
    model: "nn.Module",
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print the table for a model, which may be on the meta device or already sharded."""
    estimate_zero2_model_states_mem_needs_all_cold(
        _count(model.parameters()), num_gpus_per_node, num_nodes, additional_buffer_factor
    )


def estimate_zero3_model_states_mem_needs_all_live(
    model: "nn.Module",
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Print the table for a model, which may be on the meta device or already sharded."""
    layer = max(sum(p.numel() for p in m.parameters(recurse=False)) for m in model.modules())
    estimate_zero3_model_states_mem_needs_all_cold(
        _count(model.parameters()), layer, num_gpus_per_node, num_nodes, additional_buffer_factor
    )


def _count(params: Iterable["nn.Parameter"]) -> int:
    """Count elements, and shared ones once. Meta and sharded weights have no address to go by."""
    from zeroimpl.sharding.parameters.info import param_info

    sizes: dict[Hashable, int] = {}
    for param in params:
        place = param_info(param) or (param.untyped_storage(), param.storage_offset())
        sizes[place] = max(sizes.get(place, 0), param.numel())
    return sum(sizes.values())


def _count_gpus(per_node: int, nodes: int) -> int:
    if per_node < 1 or nodes < 1:
        raise ValueError(
            f"num_gpus_per_node and num_nodes must be at least 1, not {per_node} and {nodes}."
        )
    return nodes * per_node


def _print(subject: str, per_node: int, nodes: int, rows: dict[str, tuple[int, int]]) -> None:
    print(f"Model state by DeepSpeed's formulas at {subject},")
    print(f"on {nodes} node(s) of {per_node} GPU(s). A GB is 2^30 bytes here.")
    print(f"{'a node':>10} | {'a GPU':>8} | setting")
    for setting, (host, device) in rows.items():
        print(f" {host / 2**30:7.2f}GB | {device / 2**30:6.2f}GB | {setting}")

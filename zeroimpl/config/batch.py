"""The batch arithmetic: total = micro x accumulation x ranks."""

from typing import NamedTuple

from zeroimpl.config.findings import ConfigError


class BatchSizes(NamedTuple):
    total: int | None
    """Samples in one optimizer step over all ranks; None if the config gives no size."""
    micro: int | None
    """Samples in one forward on one rank; None if the config gives no size."""
    accumulation: int
    """Micro-batches in one optimizer step."""


def resolve_batch_sizes(
    total: int | None, micro: int | None, accumulation: int | None, world_size: int
) -> BatchSizes:
    """Derive the sizes that are missing, and check those that are given."""
    if total is None:
        accumulation = accumulation or 1
        return BatchSizes(micro and micro * accumulation * world_size, micro, accumulation)

    factors = {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": accumulation}
    given = [f"{key} ({value})" for key, value in factors.items() if value is not None]
    formula = " x ".join([*given, f"ranks ({world_size})"])
    product = (micro or 1) * (accumulation or 1) * world_size
    if micro and accumulation and total != product:
        raise ConfigError(
            f"train_batch_size: {total} is not {formula}; set it to {product} or leave it out"
        )
    if total % product:
        raise ConfigError(
            f"train_batch_size: {total} is not a multiple of {formula}; "
            f"use a multiple of {product}, such as {total - total % product + product}"
        )
    if micro is None:
        return BatchSizes(total, total // product, accumulation or 1)
    return BatchSizes(total, micro, total // (micro * world_size))

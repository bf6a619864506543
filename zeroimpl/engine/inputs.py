"""Getting batches to the model."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset


def cast_inputs(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in nested tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, Mapping):
        cast: Any = copy(value)
        cast.update({key: cast_inputs(item, dtype) for key, item in value.items()})
        return cast
    if isinstance(value, list | tuple):
        items = [cast_inputs(item, dtype) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class _EpochSampler(DistributedSampler):
    """Moves on to the next epoch's order by itself."""

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.set_epoch(self.epoch + 1)
        return indices


def check_loadable(dataset: Dataset, batch_size: int | None) -> None:
    if batch_size is None:
        raise ValueError("To build a data loader, set train_micro_batch_size_per_gpu.")
    if isinstance(dataset, IterableDataset):
        raise TypeError(
            "An IterableDataset cannot be divided among ranks by index. Build a DataLoader that "
            "gives each rank its own part."
        )


def make_loader(
    dataset: Dataset, batch_size: int | None, collate_fn: Any, drop_last: bool, rank: int, size: int
) -> DataLoader:
    check_loadable(dataset, batch_size)
    sampler = _EpochSampler(dataset, size, rank, drop_last=drop_last)
    return DataLoader(
        dataset, batch_size, sampler=sampler, collate_fn=collate_fn, drop_last=drop_last
    )

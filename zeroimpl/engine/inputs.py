"""Getting batches to the model."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset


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


def check_loadable(dataset: Dataset, batch_size: int | None) -> int:
    """Return the batch size."""
    if batch_size is None:
        raise ValueError("To build a data loader, set train_micro_batch_size_per_gpu.")
    if isinstance(dataset, IterableDataset):
        raise TypeError(
            "An IterableDataset cannot be divided among ranks by index. Build a DataLoader that "
            "gives each rank its own part."
        )
    return batch_size

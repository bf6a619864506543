"""Getting batches to the model: the loader of `training_data`, and `fp16.auto_cast`.

The loader shuffles anew in each epoch, and a checkpoint can resume it in the middle of one.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from copy import copy
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from zeroimpl.torch_private import tree_map

ROUTES = ("train", "eval", "predict", "encode")

Position = dict[str, int]
"""The dataset's size, the epoch, and the samples that all ranks together have taken from it."""


class _Sampler(DistributedSampler):
    """Gives `DistributedSampler`'s order from any point, and moves on to the next epoch itself."""

    skip = 0

    def set_epoch(self, epoch: int) -> None:
        self.skip, self.epoch = self.skip if epoch == self.epoch else 0, epoch

    def __iter__(self) -> Iterator[int]:
        size, ranks, skip = len(cast(Sized, self.dataset)), self.num_replicas, self.skip
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(size, generator=generator, device="cpu").tolist()
        rounds = (size - skip) // ranks if self.drop_last else -((skip - size) // ranks)
        self.set_epoch(self.epoch + 1)
        return iter([order[(skip + self.rank + n * ranks) % size] for n in range(rounds)])


class Loader(DataLoader):
    """A `DataLoader` of one rank's share, which knows its `position` and can move to another."""

    sampler: _Sampler
    generator: torch.Generator

    def __init__(self, dataset: Dataset, rank: int, size: int, **options: Any) -> None:
        """`options` are `DataLoader`'s, with `drop_last` among them."""
        super().__init__(
            dataset,
            sampler=_Sampler(dataset, size, rank, drop_last=options["drop_last"]),
            generator=torch.Generator(),  # or each start of an epoch would draw from the global one
            **options,
        )
        self._running: tuple[int, int] | None = None
        self._still_skipping: Callable[[], bool] | None = None

    @property
    def data_sampler(self) -> _Sampler:
        """DeepSpeed's name, by which its scripts call `set_epoch`."""
        return self.sampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        sampler, resumed = self.sampler, True
        still_skipping, self._still_skipping = self._still_skipping, None
        while resumed:
            epoch, taken, resumed = sampler.epoch, sampler.skip, False
            # The workers' seeds come from here. Ranks and epochs must not repeat augmentations.
            self.generator.manual_seed(hash((torch.initial_seed(), sampler.rank, epoch, taken)))
            for batch in super().__iter__():
                taken += cast(int, self.batch_size) * sampler.num_replicas
                self._running, moves = (epoch, taken), self._moves
                yield batch
                if resumed := self._moves != moves:  # a checkpoint was loaded inside the loop
                    break
        self._running = None
        if still_skipping is not None and still_skipping():
            sampler.set_epoch(1)

    _moves = 0

    @property
    def position(self) -> Position:
        epoch, taken = self._running or (self.sampler.epoch, self.sampler.skip)
        return {"size": len(cast(Sized, self.dataset)), "epoch": epoch, "taken": taken}

    def move_to(self, position: Position) -> None:
        self.sampler.epoch, self.sampler.skip = position["epoch"], position["taken"]
        self._running, self._moves = None, self._moves + 1

    def move_to_epoch(self, position: Position, still_skipping: Callable[[], bool]) -> None:
        """Go to the start of the saved epoch, for a script that skips the used batches itself.

        Some scripts skip that epoch's, and others all since the job began. One that has trained
        on none of its first pass is of the second kind, and so has just skipped epoch 0.
        """
        size, ranks = position["size"], self.sampler.num_replicas
        step = cast(int, self.batch_size) * ranks
        finished = position["taken"] + (step if self.drop_last else 1) > size
        self.sampler.epoch, self.sampler.skip = position["epoch"] + finished, 0
        self._running, self._still_skipping = None, still_skipping


class Loaders:
    """An engine's loaders. After a load, each takes the next saved position that fits its size."""

    def __init__(self) -> None:
        self._made: list[weakref.ref[Loader]] = []
        self._unclaimed: list[Position] = []
        self._skips = self.skips_by_default = True
        """Whether a load skips the used batches. DeepSpeed's scripts do that themselves."""
        self.just_loaded = False
        """True from a load until the engine's next `step`."""

    def add(self, loader: Loader) -> Loader:
        self._made = [*map(weakref.ref, self._alive()), weakref.ref(loader)]
        self._claim(loader)
        return loader

    def positions(self) -> list[Position]:
        return [*(loader.position for loader in self._alive()), *self._unclaimed]

    def move_to(self, positions: list[Position], skip_used: bool | None) -> None:
        self._unclaimed, self.just_loaded = list(positions), True
        self._skips = self.skips_by_default if skip_used is None else skip_used
        for loader in self._alive():
            self._claim(loader)

    def _claim(self, loader: Loader) -> None:
        for position in self._unclaimed:
            if position["size"] == loader.position["size"]:
                self._unclaimed.remove(position)
                if self._skips:
                    loader.move_to(position)
                else:
                    loader.move_to_epoch(position, lambda: self.just_loaded)
                return

    def _alive(self) -> list[Loader]:
        return [loader for reference in self._made if (loader := reference()) is not None]


def cast_inputs(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in nested tuples, lists and dicts."""

    def cast_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):  # one that torch does not know, such as a `BatchEncoding`
            changed: Any = copy(leaf)
            changed.update(cast_inputs(dict(leaf), dtype))
            return changed
        return leaf.to(dtype) if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf

    return tree_map(cast_leaf, value)


def check_loadable(dataset: Dataset, batch_size: int | None) -> int:
    """Raise unless a loader can be built, and return the batch size."""
    if batch_size is None:
        raise ValueError("To build a data loader, set train_micro_batch_size_per_gpu.")
    if isinstance(dataset, IterableDataset):
        raise TypeError(
            "An IterableDataset cannot be divided among ranks by index. Build a DataLoader that "
            "gives each rank its own part."
        )
    return batch_size

"""Putting the model's file and the optimizer's together as a `Checkpoint`."""

import math
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zeroimpl.checkpoint.contents import (
    Checkpoint,
    CheckpointError,
    ElementRange,
    Entry,
    Progress,
    SavedOptimizer,
    Training,
)
from zeroimpl.checkpoint.deepspeed.files import Files
from zeroimpl.checkpoint.deepspeed.listing import WHOLE_MODEL, Listing, unsupported
from zeroimpl.checkpoint.deepspeed.located import Located, sizes
from zeroimpl.checkpoint.deepspeed.partitions import chunks, read_partitions, read_universal
from zeroimpl.checkpoint.deepspeed.revival import revive
from zeroimpl.checkpoint.deepspeed.trained import Trained, Weight, shapes_by_group
from zeroimpl.checkpoint.deepspeed.unsharded import LiveGroups, read_unsharded

# DeepSpeed merges `client_state` into the top level of the model's file, beside these.
_OWN_KEYS = {
    *("module", "buffer_names", "param_shapes", "shared_params", "optimizer", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "data_sampler", "random_ltd"),
    *("global_steps", "global_samples", "skipped_steps", "dp_world_size", "mp_world_size"),
    *("ds_config", "ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
    *("sparse_tensor_module_names", "csr_tensor_module_names"),
}


def open_deepspeed(directory: Path, groups: LiveGroups | None = None) -> Checkpoint:
    """Open a tag's directory. Only stage 0, which names no parameter, looks at `groups`."""
    return DeepSpeedCheckpoint(directory, groups)


class DeepSpeedCheckpoint(Checkpoint):
    def __init__(self, directory: Path, groups: LiveGroups | None) -> None:
        self.directory = directory
        self._files, self._listing = Files(directory), Listing(directory)
        self._file = self._listing.model_file()
        with self._files.blaming(self._file):
            self._model = model = self._files.load(self._file)
            if model["module"] is None or "num_experts" in model:
                raise unsupported(directory / self._file, "pipeline or expert parallelism")
            kind = "DeepSpeed universal" if self._listing.is_universal else "DeepSpeed"
            self.format = f"{kind} {model.get('ds_version', '')}".strip()
            self.world_size = int(model["dp_world_size"])
            counters = ("global_steps", "skipped_steps", "global_samples")
            self.progress = Progress(*(int(model.get(key, 0)) for key in counters))
            self._tensors = {
                name: value
                for name, value in model["module"].items()
                if isinstance(value, Located) and not name.endswith("_extra_state")
            }
            self._buffers, self._ties = set(model["buffer_names"]), self._find_ties()
            self._trained = self._read_trained(groups)
            self.stage = self._trained.stage
            self.entries = self._make_entries()

    def training(self) -> Training:
        with self._files.blaming(self._file):
            model, scheduler = self._model, self._model.get("lr_scheduler")
            extras = {k: v for k, v in model["module"].items() if k not in self._tensors}
            client_state = {key: value for key, value in model.items() if key not in _OWN_KEYS}
            return Training(
                optimizer=self._optimizer(),
                scheduler=scheduler and revive(self._files, self._file, "lr_scheduler", scheduler),
                loss_scale=self._trained.loss_scale,
                client_state=revive(self._files, self._file, "client_state", client_state),
                extras=revive(self._files, self._file, "state_dict", extras),
            )

    def has_checksum(self, run: ElementRange) -> bool:
        return self._files.record_of(run).crc is not None

    def verify(self, runs: Iterable[ElementRange]) -> None:
        self._files.verify(runs)

    def read_into(self, run: ElementRange, out: Tensor) -> None:
        self._files.read_into(run, out)

    def close(self) -> None:
        """No file stays open."""

    @property
    def _weights_are_sharded(self) -> bool:
        return self._file != WHOLE_MODEL

    def _find_ties(self) -> dict[str, str]:
        """Return the first name of a tied tensor by each later one."""
        ties = dict(self._model.get("shared_params") or {}) if self._weights_are_sharded else {}
        first: dict[Located, str] = {}
        for name, tensor in self._tensors.items():
            if tensor.numel and first.setdefault(tensor, name) != name:
                ties[name] = first[tensor]
        return ties

    def _read_trained(self, groups: LiveGroups | None) -> Trained:
        if self._model.get("param_shapes") is not None:
            shapes = shapes_by_group(self._model)
            if self._listing.is_universal:
                return read_universal(self._files, shapes)
            return read_partitions(self._files, self._listing, shapes)
        if self._weights_are_sharded:
            raise CheckpointError(
                f"{self.directory / self._file} has no weights: DeepSpeed saves none at stage 3 "
                "without an optimizer. Load the files that the model was built from."
            )
        if self._model.get("optimizer") is None:
            return Trained(self._file, 0)
        others = self._buffers | set(self._ties)
        params = {name: tensor for name, tensor in self._tensors.items() if name not in others}
        return read_unsharded(self._files, self._file, self._model["optimizer"], params, groups)

    def _frozen_chunks(self) -> dict[str, Weight]:
        """At stage 3, each rank's model file has its chunk of every frozen parameter."""
        shapes = self._model.get("frozen_param_shapes")
        if not shapes or not self._weights_are_sharded:
            return {}
        names = self._listing.model_files(int(self._model["dp_world_size"]))
        found: dict[str, list[Any]] = {name: [] for name in shapes}
        for file in names:
            with self._files.blaming(file):
                fragments = self._files.load(file)["frozen_param_fragments"]
                for name, ranks in found.items():
                    ranks.append(fragments[name].series())
                    if ranks[-1].numel != -(-math.prod(sizes(shapes[name])) // len(names)):
                        raise ValueError(f"its part of {name} has the wrong length")
                    if ranks[-1].dtype != self._tensors.get(name, ranks[-1]).dtype:
                        raise unsupported(self.directory / file, "quantized weights")
        return {
            name: Weight(sizes(shapes[name]), chunks(ranks, 0, math.prod(shapes[name])))
            for name, ranks in found.items()
        }

    def _make_entries(self) -> dict[str, Entry]:
        weights, entries = self._trained.weights | self._frozen_chunks(), {}
        for name in dict.fromkeys([*self._tensors, *weights]):
            if not isinstance(name, str):
                raise TypeError("a tensor's name is not a string")
            if name in weights:
                entries[name] = self._entry(name, weights[name])
            elif name not in self._ties and not self._is_placeholder(name):
                tensor, order = self._tensors[name], self._tensors[name].order
                whole = Weight(tensor.shape, tensor.series(order), order=order)
                entries[name] = self._entry(name, whole)
        for alias, name in self._ties.items():
            if name in entries and alias not in entries:
                entries[name].aliases += (str(alias),)
        return entries

    def _is_placeholder(self, name: str) -> bool:
        empty = not self._tensors[name].numel
        return empty and self._weights_are_sharded and name not in self._buffers

    def _entry(self, name: str, weight: Weight) -> Entry:
        trained = name in self._trained.weights
        kind: Any = "trained" if trained else "buffer" if name in self._buffers else "frozen"
        dtype = self._tensors.get(name, weight.master).dtype
        order = weight.order or tuple(range(len(weight.shape)))
        state = {} if self._trained.obstacle else weight.state
        return Entry(kind, weight.shape, dtype, order, weight.master, state=state)

    def _optimizer(self) -> SavedOptimizer | None:
        trained, files = self._trained, self._files
        if trained.obstacle:
            warnings.warn(
                f"The optimizer's state in {self.directory / trained.file} is left out: "
                f"{trained.obstacle}.",
                stacklevel=2,
            )
        if trained.obstacle or not trained.groups:
            return None
        groups = [
            (names, revive(files, trained.file, "param_group", options))
            for names, options in trained.groups
        ]
        scalars = {
            name: revive(files, trained.file, "optimizer.state", weight.scalars)
            for name, weight in trained.weights.items()
            if weight.scalars
        }
        for state in scalars.values():
            if isinstance(state.get("step"), int):  # torch's optimizers take only a tensor
                state["step"] = torch.tensor(float(state["step"]), device="cpu")
        return SavedOptimizer(None, groups, scalars, self._flaw())

    def _flaw(self) -> str | None:
        """The factor changes along with a dynamic scale, so it cannot be taken out again."""
        scale = (self._trained.loss_scale or {}).get("value", 1)
        if self.stage != 0 or scale == 1 or self._model.get("ds_version") != "0.20.3":
            return None
        return (
            f"Its optimizer's state comes from gradients that were about {scale:g} times too "
            "small: at stage 0, DeepSpeed 0.20.3 divides them by a loss scale that it has not "
            "applied. With gradients of full size, the next updates would be too large"
        )

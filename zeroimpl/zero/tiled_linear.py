"""`TiledLinear`: a linear layer that is too large to gather, as a grid of small ones.

                 input:  x0       x1       x2
    y0 = sum of  linears[0][0]   [0][1]   [0][2] + bias
    y1 = sum of  linears[1][0]   [1][1]   [1][2] + bias

Each tile is a unit of its own, so stage 3 gathers one and prefetches the next.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.sharding.model_plan import APART_MARK
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.torch_private import top_saved_tensor_hooks
from zeroimpl.zero.gathered import GatheredParameters


class TiledLinear(nn.Module):
    """Computes what `nn.Linear(in_features, out_features, bias)` does, a tile at a time.

    Args:
        in_splits: the tiles along the input. Where sizes do not divide, the first are one wider.
        out_splits: the tiles along the output.
        input_is_already_split: the input is a sequence of `in_splits` tensors.
        combine_out_splits: if false, the output is a list of `out_splits` tensors.
        linear_cls: builds a tile, as `linear_cls(in_features, out_features, bias=..., **kwargs)`.
        init_linear: a layer to copy the weights of; see `copy_params_from`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: Callable[..., nn.Module] = nn.Linear,
        init_linear: nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.use_bias = in_features, out_features, bias
        self.in_splits, self.out_splits = in_splits, out_splits
        self.input_is_already_split = input_is_already_split
        self.combine_out_splits = combine_out_splits
        self.in_parts = _boundaries("in", in_features, in_splits)
        self.out_parts = _boundaries("out", out_features, out_splits)
        self.linears: Any = nn.ModuleList()
        for height in _widths(self.out_parts):
            self.linears.append(row := nn.ModuleList())
            for number, width in enumerate(_widths(self.in_parts), start=1):
                tile = linear_cls(width, height, bias=bias and number == in_splits, **kwargs)
                vars(tile)[APART_MARK] = True
                self._rescale(tile)
                row.append(tile)  # under Init this shards it, before the next one is built
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: Tensor | Sequence[Tensor]) -> Any:
        inputs = self._split(input_)
        with _hide_weights_from_checkpoint():
            outputs = [self._run_row(row, inputs) for row in self.linears]
        return self._combine(outputs) if self.combine_out_splits else outputs

    def reset_parameters(self) -> None:
        for tile, _, _ in self._tiles():
            tile.reset_parameters()
            self._rescale(tile)

    @torch.no_grad()
    def copy_params_from(self, other: nn.Module) -> None:
        """Copy a whole layer's weight and bias into the tiles.

        If either layer is sharded, call it on every rank. Sharded tiles get the first rank's
        values.
        """
        weight, bias = getattr(other, "weight", None), getattr(other, "bias", None)
        found = [getattr(tensor, "shape", None) for tensor in (weight, bias)]
        found = [None if shape is None else tuple(shape) for shape in found]
        rows = self.out_features
        wanted = [(rows, self.in_features), (rows,) if self.use_bias else None]
        if weight is None or found != wanted:
            raise ValueError(
                f"Cannot copy a layer with weight {found[0]} and bias {found[1]} into a "
                f"TiledLinear with weight {wanted[0]} and bias {wanted[1]}. Build it with that "
                "layer's in_features, out_features and bias."
            )
        with GatheredParameters([weight, bias]):
            for tile, down, across in self._tiles():
                with GatheredParameters(tile.parameters(), _first_rank(tile.weight)):
                    tile.weight.copy_(weight[down, across])
                    if bias is not None and across.stop == self.in_features:
                        tile.bias.copy_(bias[down])

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "in_splits", "out_splits")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _tiles(self) -> Iterator[tuple[Any, slice, slice]]:
        """Yield each tile with the rows and columns that it has of the whole weight."""
        for row, down in zip(self.linears, pairwise(self.out_parts), strict=True):
            for tile, across in zip(row, pairwise(self.in_parts), strict=True):
                yield tile, slice(*down), slice(*across)

    @torch.no_grad()
    def _rescale(self, tile: Any) -> None:
        """Scale `nn.Linear`'s initial values, which depend on the fan-in, to the whole layer's."""
        methods = ("__init__", "reset_parameters")
        if all(getattr(type(tile), name, None) is getattr(nn.Linear, name) for name in methods):
            for param in tile.parameters():
                param.mul_(math.sqrt(tile.in_features / self.in_features))

    def _split(self, input_: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
        widths = _widths(self.in_parts)
        inputs = [input_] if isinstance(input_, Tensor) else input_
        expected = widths if self.input_is_already_split else [self.in_features]
        if [tuple(part.shape[-1:]) for part in inputs] != [(width,) for width in expected]:
            raise ValueError(
                f"With input_is_already_split={self.input_is_already_split}, this TiledLinear "
                f"needs {len(expected)} tensor(s) with last dimensions {expected}, but got shapes "
                f"{[tuple(part.shape) for part in inputs]}."
            )
        return inputs if len(inputs) == len(widths) else inputs[0].split(widths, dim=-1)

    def _run_row(self, row: nn.ModuleList, inputs: Sequence[Tensor]) -> Any:
        total = None
        for tile, part in zip(row, inputs, strict=True):
            output = tile(part)
            total = output if total is None else total + output
        return total

    def _combine(self, outputs: list[Any]) -> Any:
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class TiledLinearReturnBias(TiledLinear):
    """For a `linear_cls` that returns `(output, bias)` and leaves adding the bias to its caller."""

    def _run_row(self, row: nn.ModuleList, inputs: Sequence[Tensor]) -> Any:
        total = None
        for tile, part in zip(row, inputs, strict=True):
            if not isinstance(result := tile(part), tuple) or len(result) != 2:
                raise TypeError(
                    f"TiledLinearReturnBias needs a linear_cls that returns (output, bias), which "
                    f"{type(tile).__name__} does not. Use TiledLinear for it."
                )
            output, bias = result
            total = output if total is None else total + output
        # A clone, since a later use of the parameter itself would gather its tile again.
        return total, None if bias is None else bias.clone()

    def _combine(self, outputs: list[Any]) -> Any:
        totals, biases = zip(*outputs, strict=True)
        bias = None if biases[0] is None else torch.cat(biases, dim=-1)
        return super()._combine(list(totals)), bias


def _boundaries(side: str, features: int, splits: int) -> list[int]:
    """Return where each tile begins along one side, and where the last one ends."""
    if not isinstance(splits, int) or not 1 <= splits <= features:
        raise ValueError(
            f"{side}_splits must be a whole number from 1 to {side}_features, which is "
            f"{features}, not {splits!r}."
        )
    width, wider = divmod(features, splits)
    return [number * width + min(number, wider) for number in range(splits + 1)]


def _widths(boundaries: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(boundaries)]


def _first_rank(param: Tensor) -> int | None:
    info = param_info(param)
    return None if info is None else info.unit.owner.passes.control.global_ranks[0]


def _hide_weights_from_checkpoint() -> AbstractContextManager[Any]:
    """Keep the recompute of an activation checkpoint from holding all tiles at once.

    If the saved-tensor hooks on top are a checkpoint's, the engine passes weights on to them, and
    the recompute then keeps every tile until backward has read it. So this puts a pair of hooks on
    top that only forwards to those below. Under any such hooks the engine saves a `SavedWeightRef`
    in place of a weight; see Note [Unpack].
    """
    if (outer := top_saved_tensor_hooks()) is None:
        return nullcontext()
    pack, unpack = outer
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: pack(tensor), unpack)

"""DeepSpeed's three tiled functions, for a script that tiles its own layers.

They cut their inputs as DeepSpeed does, so a mean over tiles has the same value. Each holds the
units of `compute_params` for all of its tiles. A parameter that is missing there still gets its
gradient.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zeroimpl.tiling.compute import Tiles, map_tiles, sum_tiles
from zeroimpl.tiling.weights import Weights
from zeroimpl.torch_private import uncompiled

Function = Callable[..., Tensor]


class TiledMLP:
    """Runs a function of each token alone in tiles, and keeps only its input for backward."""

    @staticmethod
    @uncompiled
    def apply(
        fn: Function,
        self: Any,
        x: Tensor,
        shards: int,
        compute_params: Iterable[Tensor] | None = None,
    ) -> Tensor:
        """Return `fn(self, x)`, computed in `shards` tiles along the last dimension but one."""
        if x.dim() < 2:
            raise ValueError(f"TiledMLP needs (..., tokens, width), but x has {tuple(x.shape)}.")
        if isinstance(self, nn.Module):
            compute_params = [*(compute_params or ()), *self.parameters()]
        sizes = _chunk_sizes(x.shape[-2], shards)
        weights = _weights(compute_params)
        return map_tiles(Tiles(partial(fn, self), sizes, weights, -2, -2, module=_module(self)), x)


class TiledFusedLogitsLoss:
    """Runs a head and its loss in tiles, so that the whole logits never exist."""

    @staticmethod
    @uncompiled
    def apply(
        fn: Function,
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Iterable[Tensor] | None = None,
        output_reduction: str = "mean",
    ) -> Tensor:
        """Return the sum or the mean of `fn(self, x, y[, mask])` over `shards` tiles.

        The tiles have the batch and the sequence flattened into one dimension. The mean is over
        tiles, whatever their numbers of tokens. It is in fp32 even if their losses are not.
        """
        _check_reduction(output_reduction, "mean", "sum")
        inputs = {"x": x, "y": y} if mask is None else {"x": x, "y": y, "mask": mask}
        if x.dim() < 2 or any(other.shape[:2] != x.shape[:2] for other in inputs.values()):
            shapes = ", ".join(f"{name} has {tuple(t.shape)}" for name, t in inputs.items())
            raise ValueError(f"All inputs must start with the same (batch, length), but {shapes}.")
        sizes = _chunk_sizes(x.shape[:2].numel(), shards)
        function, weights = partial(_one_number, fn, self), _weights(compute_params)
        tiles = Tiles(function, sizes, weights, 0, None, module=_module(self))
        total = sum_tiles(tiles, *(tensor.flatten(0, 1) for tensor in inputs.values()))
        return total / len(sizes) if output_reduction == "mean" else total


@uncompiled
def sequence_tiled_compute(
    fn: Function,
    seqlen: int,
    shards: int,
    kwargs_to_shard: Mapping[str, Tensor],
    kwargs_to_pass: Mapping[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: Iterable[Tensor] | None = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """Call `fn` by keywords on `shards` tiles of the sequence, then join and reduce its results.

    Args:
        kwargs_to_shard: tensors of shape (batch, seqlen, ...), which are cut.
        kwargs_to_pass: what each tile gets whole.
        grad_requiring_tensor_key: one of those names. Every tensor that requires a gradient gets
            one, whether or not it is named here.
        output_unshard_dimension: along which to join the results. With 0, they are stacked.
        output_reduction: "mean" or "sum" of all their elements, or None.
    """
    _check_reduction(output_reduction, "mean", "sum", None)
    if grad_requiring_tensor_key not in {**kwargs_to_shard, **kwargs_to_pass}:
        raise ValueError(
            f"grad_requiring_tensor_key is {grad_requiring_tensor_key!r}, which is not among the "
            f"arguments {[*kwargs_to_shard, *kwargs_to_pass]}."
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in kwargs_to_shard.items()}
    if not shapes or any(shape[1:2] != (seqlen,) for shape in shapes.values()):
        raise ValueError(f"kwargs_to_shard needs tensors of (batch, {seqlen}, ...), not {shapes}.")
    sizes = _chunk_sizes(seqlen, shards)
    sizes += [0] * (shards - len(sizes))  # these count in a mean
    passed = kwargs_to_pass.items()
    whole = {name: x for name, x in passed if isinstance(x, Tensor) and x.grad_fn is not None}
    leaves = [x for _, x in passed if isinstance(x, Tensor) and x.requires_grad and x.is_leaf]
    inputs = {**kwargs_to_shard, **whole}
    names, fixed = list(inputs), {name: x for name, x in passed if name not in whole}

    def call(*tensors: Tensor) -> Tensor:
        return fn(**dict(zip(names, tensors, strict=True)), **fixed)

    weights, joined = _weights(compute_params, leaves), output_unshard_dimension or None
    output = map_tiles(Tiles(call, sizes, weights, 1, joined, len(whole)), *inputs.values())
    return output if output_reduction is None else getattr(output, output_reduction)()


def _weights(named: Iterable[Tensor] | None, others: Iterable[Tensor] = ()) -> Weights:
    """If none are named, an empty one makes sure that backward runs, and finds the real ones."""
    return Weights([*([torch.empty(0, requires_grad=True)] if named is None else named), *others])


def _module(owner: object) -> nn.Module | None:
    return owner if isinstance(owner, nn.Module) else None


def _chunk_sizes(length: int, shards: int) -> list[int]:
    """Return the sizes of `torch.chunk`'s parts, of which there may be fewer than `shards`."""
    if int(shards) != shards or shards < 1:
        raise ValueError(f"shards must be a whole number of at least 1, not {shards!r}.")
    step = max(1, -(-length // int(shards)))
    return [min(step, length - start) for start in range(0, length, step)] or [0]


def _one_number(fn: Function, *args: Any) -> Tensor:
    loss = fn(*args)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"A tile's loss must be a tensor of one element, but fn returned {found}.")
    return loss.reshape(())


def _check_reduction(reduction: str | None, *known: str | None) -> None:
    if reduction not in known:
        raise ValueError(f"output_reduction must be one of {known}, not {reduction!r}.")

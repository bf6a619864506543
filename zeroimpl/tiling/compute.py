"""Running a token-wise function on one tile of tokens at a time, in forward and in backward.

Note [Tiles]
    A function of each token alone, such as an MLP or a head with its loss, needs the activations of
    only one tile at a time. There are two ways to get its gradients:

    `map_tiles`   keeps only its inputs. Backward computes each tile again, and differentiates it.
    `sum_tiles`   differentiates each tile at once, in forward. Its result is one number, so all
                  that backward has left to do is to multiply by the incoming gradient.

    Either way the tiles are differentiated by `autograd.grad`, which fires no hook of the engine.
    Their gradients are added up in fp32, and leave as those of one node of the outer graph. So
    each parameter gets one gradient, which has every factor that was applied to the loss.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from zeroimpl.device.heap import HeapTrimmer
from zeroimpl.tiling.switches import Switches
from zeroimpl.tiling.weights import Weights
from zeroimpl.torch_private import reaches_all_leaves, uncompiled, without_tensor_hooks


class Autocast(NamedTuple):
    """The state of autocast at some moment, to compute later as one would have then."""

    device_type: str
    enabled: bool
    dtype: torch.dtype

    @staticmethod
    def now(device: torch.device) -> "Autocast":
        kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        return Autocast(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))

    def again(self) -> AbstractContextManager[Any]:
        """The cache is off, since a cast that tiles shared would belong to one tile's graph."""
        return torch.autocast(self.device_type, self.dtype, self.enabled, cache_enabled=False)


@dataclass
class Tiles:
    """A function, and how its inputs are cut into tiles."""

    function: Callable[..., Tensor]
    sizes: Sequence[int]
    """The length of each tile."""
    weights: Weights
    dim: int = 0
    """The dimension of the inputs that is cut."""
    output_dim: int | None = 0
    """The dimension along which `map_tiles` joins the results. With None, it stacks them."""
    uncut: int = 0
    """So many of the inputs, at their end, go to each tile whole."""
    module: nn.Module | None = None
    """What `function` calls. Backward runs it with the `Switches` that it had in forward."""

    def of(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yield the arguments of each tile."""
        cut, start = len(inputs) - self.uncut, 0
        for size in self.sizes:
            yield [*(x.narrow(self.dim, start, size) for x in inputs[:cut]), *inputs[cut:]]
            start += size

    def parts_of(self, output: Tensor) -> Sequence[Tensor]:
        """Return each tile's part of the joined result, or of its gradient."""
        if self.output_dim is None:
            return output.unbind()
        return output.split(list(self.sizes), self.output_dim)


rehearsal: ContextVar[Callable[[Tiles], Tiles]] = ContextVar("rehearsal", default=lambda same: same)
"""Gets each loop before it runs. `zeroimpl estimate` sets it, to run only a few of the tiles."""


def even_sizes(length: int, most: int) -> list[int]:
    """Cut `length` into the fewest tiles of at most `most`, of sizes that differ by at most 1."""
    count = max(1, -(-length // most))
    return [length // count + (tile < length % count) for tile in range(count)]


@uncompiled
def map_tiles(tiles: Tiles, *inputs: Tensor) -> Tensor:
    """Return the joined results of all tiles. Only the inputs are kept for backward."""
    tiles = rehearsal.get()(tiles)
    trained = tiles.weights.trained
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *trained))):
        with tiles.weights.held(), torch.no_grad():
            return _forward(tiles, inputs)
    saved = _SaveInputs.apply(len(inputs), *inputs, *trained)
    with tiles.weights.held():
        return _Recomputed.apply(tiles, saved, *inputs, *trained)


@uncompiled
def sum_tiles(tiles: Tiles, *inputs: Tensor) -> Tensor:
    """Return the sum of the tiles' results, which are single numbers. No tile is computed twice.

    fp16 is the exception: its gradients need the loss scale, which only backward brings.
    """
    tiles, autocast = rehearsal.get()(tiles), Autocast.now(inputs[0].device)
    dtypes = [x.dtype for x in (*inputs, *tiles.weights.trained)]
    dtypes += [autocast.dtype] if autocast.enabled else []
    if not torch.is_grad_enabled() or torch.float16 in dtypes:
        assert tiles.output_dim is None
        return _widened(map_tiles(tiles, *inputs)).sum(0)
    sums, results = _GradientSums(tiles, inputs), []
    with tiles.weights.held():
        for arguments in tiles.of(inputs):
            results.append(sums.add_tile(arguments, autocast, None))
    total = _widened(torch.stack(results)).sum(0)
    gradients = [*sums.of_inputs, *sums.of_leaves.values()]
    return _Differentiated.apply([total, *gradients], *inputs, *sums.of_leaves)


def _widened(tensor: Tensor, copy: bool = False) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=copy)


def _forward(tiles: Tiles, inputs: Sequence[Tensor]) -> Tensor:
    """Write each tile's result into its place. `torch.cat` would hold all of them twice."""
    output, parts = None, iter(list[Tensor]())
    for arguments in tiles.of([x.detach() for x in inputs]):
        with Autocast.now(inputs[0].device).again():
            result = _checked(tiles.function(*arguments))
        if output is None:
            shape = list(result.shape)
            if tiles.output_dim is None:
                shape.insert(0, len(tiles.sizes))
            elif shape:
                shape[tiles.output_dim] = sum(tiles.sizes)
            if not shape:
                raise ValueError("A tile has returned a single number, which cannot be joined.")
            parts = iter(tiles.parts_of(output := result.new_empty(shape)))
        if (part := next(parts)).shape != result.shape:
            raise ValueError(
                f"A tile has returned the shape {tuple(result.shape)}, where {tuple(part.shape)} "
                "was expected. A tiled function must give one result for each token."
            )
        part.copy_(result)
        del result
    assert output is not None
    return output


def _checked(result: object) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(f"A tiled function must return one tensor, not a {type(result).__name__}.")
    return result


class _GradientSums:
    """Differentiates tile after tile, and collects the gradients of the inputs and of all leaves.

    The leaves are found in each tile's graph, so a parameter counts even if nobody has named it.
    """

    def __init__(self, tiles: Tiles, inputs: Sequence[Tensor]) -> None:
        self._tiles, self._inputs, self._start = tiles, inputs, 0
        self.of_inputs: list[Tensor | None] = [None] * len(inputs)
        self.of_leaves: dict[Tensor, Tensor] = {}

    def add_tile(
        self, arguments: Sequence[Tensor], autocast: Autocast, incoming: Tensor | None
    ) -> Tensor:
        """Compute the next tile, add its gradients, and return its result."""
        pairs = zip(arguments, self._inputs, strict=True)
        leaves = [tile.detach().requires_grad_(whole.requires_grad) for tile, whole in pairs]
        # These hooks hide the tile from those of a checkpoint or an offloader around it.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, _same), autocast.again():
            # They are views, since the hooks of torch's counter of FLOPs fail on a leaf here.
            result = _checked(self._tiles.function(*(leaf.view_as(leaf) for leaf in leaves)))
        with autocast._replace(enabled=False).again():
            gradients = gradients_of_leaves(result, incoming)
        dim, cut = self._tiles.dim, len(leaves) - self._tiles.uncut
        for index, leaf in enumerate(leaves):
            so_far = self.of_inputs[index]
            if (gradient := gradients.pop(leaf, None)) is None:
                continue
            if index >= cut:
                self.of_inputs[index] = self._added(so_far, gradient)
                continue
            if so_far is None:
                so_far = self.of_inputs[index] = gradient.new_zeros(self._inputs[index].shape)
            so_far.narrow(dim, self._start, leaf.shape[dim]).copy_(gradient)
        while gradients:
            leaf, gradient = gradients.popitem()
            self.of_leaves[leaf] = self._added(self.of_leaves.get(leaf), gradient)
        self._start += leaves[0].shape[dim]
        return result.detach()

    def _added(self, so_far: Tensor | None, gradient: Tensor) -> Tensor:
        if so_far is not None:
            return so_far.add_(gradient)
        dense = gradient.to_dense()
        return dense if len(self._tiles.sizes) == 1 else _widened(dense, copy=True)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def gradients_of_leaves(result: Tensor, incoming: Tensor | None) -> dict[Tensor, Tensor]:
    """Return what `result.backward(incoming)` would add to each leaf's `.grad`.

    Their order follows from the graph alone. It becomes that of the reductions, which ranks share.
    """
    stack: list[Any] = [get_gradient_edge(result).node] if result.requires_grad else []
    seen, edges = set(stack), {}
    while stack:
        node = stack.pop()
        if node.name() == "torch::autograd::AccumulateGrad":
            edges[node.variable] = GradientEdge(node, 0)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)
    if not edges:
        return {}
    with without_tensor_hooks(list(edges)):  # the outer backward runs them, on the sum
        found = torch.autograd.grad(result, list(edges.values()), incoming, allow_unused=True)
    return {leaf: grad for leaf, grad in zip(edges, found, strict=True) if grad is not None}


class RandomState:
    """The state of the random generators, so that a recompute draws the same dropout masks."""

    def __init__(self, tensor: Tensor) -> None:
        self._host, self._type = torch.get_rng_state(), tensor.device.type
        self._devices, self._states = get_device_states(tensor)

    @contextmanager
    def again(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if self._devices:
                stack.enter_context(torch.random.fork_rng(self._devices, device_type=self._type))
                set_device_states(self._devices, self._states, device_type=self._type)
            torch.set_rng_state(self._host)
            yield


class _SaveInputs(torch.autograd.Function):
    """Saves the inputs of `_Recomputed` before it runs, where a function saves its own after.

    The recompute of a non-reentrant checkpoint stops once everything has been saved. So an MLP at
    the end of a checkpointed block is left out of it, and runs twice in a step, not three times.
    """

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[:count])
        return torch.empty(0, device=tensors[0].device)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Recomputed(torch.autograd.Function):
    """`map_tiles`. Its tensors are the inputs, and then the trained weights."""

    @staticmethod
    def forward(ctx: Any, tiles: Tiles, saved: Tensor, *tensors: Tensor) -> Tensor:
        inputs = tensors[: len(tensors) - len(tiles.weights.trained)]
        ctx.tiles, ctx.saver, ctx.tokens = tiles, saved.grad_fn, tiles.weights.tokens()
        ctx.autocast, ctx.random = Autocast.now(saved.device), RandomState(saved)
        _return_free_memory(saved)
        output = _forward(tiles, inputs)
        ctx.switches = Switches(tiles.module)
        return output

    @staticmethod
    @uncompiled
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        tiles, inputs, tokens = ctx.tiles, ctx.saver.saved_tensors, ctx.tokens
        if tiles.weights.have_changed(frozen_too=False):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a weight of a tiled layer. Call backward before the step."
            )
        _return_free_memory(incoming)
        ctx.tokens, sums = None, _GradientSums(tiles, inputs)
        with tiles.weights.held(tokens), ctx.random.again(), ctx.switches.again():
            for arguments, part in zip(tiles.of(inputs), tiles.parts_of(incoming), strict=True):
                sums.add_tile(arguments, ctx.autocast, part)
        named = [sums.of_leaves.pop(param, None) for param in tiles.weights.trained]
        if sums.of_leaves and reaches_all_leaves():  # the outer graph has no edge to these
            gradients = [total.to(leaf.dtype) for leaf, total in sums.of_leaves.items()]
            torch.autograd.backward(list(sums.of_leaves), gradients)
        return None, None, *sums.of_inputs, *named


class _Differentiated(torch.autograd.Function):
    """`sum_tiles`. It gets the total, and the total's gradient for each of its tensors."""

    @staticmethod
    def forward(ctx: Any, known: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*known[1:])
        return known[0]

    @staticmethod
    @uncompiled
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        factor = incoming.reshape(())
        return None, *(None if g is None else _widened(g) * factor for g in ctx.saved_tensors)


def _return_free_memory(like: Tensor) -> None:
    """On the CPU, the holes that a long sequence's blocks leave in the heap would stay resident."""
    if like.is_cpu:
        _heap(os.getpid()).trim_if_grown()


@cache
def _heap(pid: int) -> HeapTrimmer:
    return HeapTrimmer(2**29)  # more than most blocks reuse, so that few pages are faulted in again


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "A tiled layer has no second derivative. Leave out create_graph=True, or turn off "
            "zeroimpl.tiling and call the layer untiled."
        )

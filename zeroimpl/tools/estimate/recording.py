"""Records a forward and a backward as events: module calls, uses of weights, operators, memory."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from zeroimpl.engine.cpu_gradients import Product, diverted, is_large_linear, is_plain
from zeroimpl.engine.simulation.events import EventKind, Operator, OpEvent
from zeroimpl.parallel.sequence.masks import LazyMask
from zeroimpl.parallel.sequence.sliced import Sliced
from zeroimpl.tiling.logits import LazyLogits
from zeroimpl.tools.estimate.operators import describe, matmul
from zeroimpl.tools.estimate.quantized import PackedLinear
from zeroimpl.tools.estimate.repeats import RepeatedBlocks
from zeroimpl.torch_private import (
    cast_source,
    in_backward,
    in_plain_backward,
    view_base,
)

_WRAPPERS = Sliced, LazyLogits, LazyMask
"""Tensors without memory of their own. What they do to plain ones is recorded instead."""


class _Saved(NamedTuple):
    tensor: Tensor
    name: str | None = None
    cast: int = 0


class Recorder(TorchDispatchMode):
    """Watches a model through module hooks, saved-tensor hooks and every operator that it runs.

    Activations are counted by storage, from the operator that makes one until it is freed. Each
    gradient is dropped once it is accumulated, as the engine takes it away. The hooks are never
    removed, so give it a copy of the model.
    """

    def __init__(
        self, model: nn.Module, runs: Collection[RepeatedBlocks] = (), cpu_gradients: bool = False
    ) -> None:
        """With `cpu_gradients`, large ones are never allocated: see `engine/cpu_gradients.py`."""
        super().__init__()
        self._events: list[OpEvent] = []
        self._names = {p.untyped_storage(): name for name, p in model.named_parameters()}
        self._sizes: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        """The bytes that count for each storage, in a list that its finalizer shares."""
        self._level = self._peak = 0  # bytes, relative to the last event
        self._operators: list[Operator] = []  # since the last event
        self._saved, self._times = 0, 1
        for buffer in model.buffers():
            self._count(buffer)
        for path, module in model.named_modules():
            if any(True for _ in module.parameters()):
                self._hook(path, module, cpu_gradients)
        for path in (path for run in runs for path in (run.before, run.sample)):
            model.get_submodule(path).register_forward_hook(partial(self._hook_output, path))
        for name, param in model.named_parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(partial(self._deliver, name))

    def record(self, forward: Callable[[], Tensor]) -> list[OpEvent]:
        """Run `forward`, which returns the loss, and then its backward."""
        with self:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                loss = forward()
            self._add_event(EventKind.END_OF_FORWARD)
            loss.backward()
            self._add_event(EventKind.END_OF_BACKWARD)
        return self._events

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # over half of all calls, on fake tensors
            return args[0].fake_device if isinstance(args[0], FakeTensor) else NotImplemented
        operands = tensors_in([args, kwargs])
        if any(isinstance(tensor, _WRAPPERS) for tensor in operands):
            return NotImplemented
        inputs = {tensor.untyped_storage() for tensor in operands}
        result = func(*args, **(kwargs or {}))
        recomputes = torch.is_grad_enabled()
        if (recomputes or not in_backward()) and _reads_values(func):
            for name in sorted(filter(None, map(self._names.get, inputs))):
                if not self._events or self._events[-1][:2] != (EventKind.USE, name):
                    self._add_event(EventKind.USE, name)
        outputs = [tensor for tensor in tensors_in(result) if tensor.device.type != "meta"]
        if (operator := describe(func, args, operands, outputs)) is not None:
            self._operators += [operator] * self._times
        for tensor in outputs:
            if tensor.untyped_storage() not in inputs:
                self._count(tensor)
        return result

    def add_transfer(self, kind: EventKind, name: str, sent: int) -> None:
        self._add_event(kind, name)
        self._events[-1] = self._events[-1]._replace(sent=sent)

    def add_for_weights(self, kind: EventKind, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._add_event(kind, self._names[weight.untyped_storage()])

    @contextmanager
    def repeating(self, times: int) -> Iterator[None]:
        """Count each operator of a `with` block so many times."""
        self._times *= times
        try:
            yield
        finally:
            self._times //= times

    def on_host(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Return hooks under which a checkpoint's inputs go to the host, and come back as new."""

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if isinstance(tensor, _WRAPPERS) or not (tensor.is_floating_point() and tensor.numel()):
                return lambda: tensor
            self.add_transfer(EventKind.OFFLOAD, "", tensor.nbytes)
            return partial(reload, tensor.new_empty(0), tensor.shape)

        def reload(like: Tensor, shape: torch.Size) -> Tensor:
            self.add_transfer(EventKind.RELOAD, "", shape.numel() * like.itemsize)
            return like.new_empty(shape)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())

    def _count(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._sizes:
            self._sizes[storage] = size = [storage.nbytes()]
            self._level += size[0]
            self._peak = max(self._peak, self._level)
            weakref.finalize(storage, self._forget, size).atexit = False

    def _forget(self, size: list[int]) -> int:
        nbytes, size[0] = size[0], 0
        self._level -= nbytes
        return nbytes

    def _add_event(self, kind: EventKind, name: str = "", cast: int = 0) -> None:
        work = tuple(self._operators), self._saved
        self._events.append(OpEvent(kind, name, self._peak, self._level, cast, *work))
        self._level = self._peak = self._saved = 0
        self._operators.clear()

    def _hook(self, path: str, module: nn.Module, cpu_gradients: bool) -> None:
        module.register_forward_pre_hook(lambda *_: self._add_event(EventKind.PRE_FORWARD, path))
        module.register_forward_hook(
            lambda *_: self._add_event(EventKind.POST_FORWARD, path), always_call=True
        )
        if cpu_gradients and is_plain(module, nn.Embedding):
            module.register_forward_hook(self._divert_embedding, prepend=True)
        if cpu_gradients and is_large_linear(module):
            module.register_forward_hook(self._divert_linear, prepend=True)
        if isinstance(module, PackedLinear):
            module.register_forward_hook(self._save_parts, prepend=True)

    def _save_parts(self, layer: PackedLinear, args: Any, output: Tensor) -> None:
        """Have the parts gathered for backward, as the hooks of `adapters/layers.py` do."""
        if output.grad_fn is None:
            return
        names = [self._names[part.untyped_storage()] for part in layer.parts()]
        self._saved += len(names)

        def add_events(kind: EventKind, *_: Any) -> None:
            for name in names:
                self._add_event(kind, name)

        add_events(EventKind.SAVE)
        output.grad_fn.register_prehook(partial(add_events, EventKind.UNPACK))

    def _divert_linear(self, module: Any, args: Any, output: Tensor) -> Tensor | None:
        if not (args and output.requires_grad and output.dtype == torch.float32):
            return None
        offer = partial(self._deliver_directly, self._names[module.weight.untyped_storage()])
        return diverted(module, args[0], output, offer)

    def _divert_embedding(self, module: Any, args: Any, output: Tensor) -> None:
        if output.grad_fn is not None and args and not module.scale_grad_by_freq:
            name = self._names[module.weight.untyped_storage()]
            output.grad_fn.register_prehook(partial(self._deliver_directly, name))

    def _deliver_directly(self, name: str, grads: Any) -> tuple[None] | None:
        if not in_plain_backward():  # a tile's, which wants the gradient itself
            return None
        if isinstance(grads, Product):  # which the engine computes in the gradient's place
            self._operators.append(matmul(*grads, len(grads.left) * grads.right.shape[1]))
        self._add_event(EventKind.GRADIENT, name)
        return (None,)

    def _deliver(self, name: str, param: Tensor) -> None:
        if param.grad is not None:
            self._add_event(EventKind.GRADIENT, name)
            param.grad = None

    def _hook_output(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if not in_backward():
            first = tensors_in(output)[0]
            first = first.rows() if isinstance(first, Sliced) else first
            first.register_hook(lambda _: self._add_event(EventKind.PRE_BACKWARD, path))

    def _pack(self, tensor: Tensor) -> _Saved:
        self._saved += 1
        if isinstance(tensor, _WRAPPERS):
            return _Saved(tensor)
        name, cast = self._names.get(tensor.untyped_storage()), 0
        if name is None and (source := cast_source(view_base(tensor))) is not None:
            name = self._names.get(source.untyped_storage())
            cast = self._forget(self._sizes[tensor.untyped_storage()]) if name else 0
        if name is not None:
            self._add_event(EventKind.SAVE, name, cast)
        return _Saved(tensor if name else tensor.detach(), name, cast)

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.name is not None:
            self._add_event(EventKind.UNPACK, saved.name, saved.cast)
        return saved.tensor


def _reads_values(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return func.namespace != "prim" and not (name.startswith("new_") or name.endswith("_like"))


def tensors_in(value: Any) -> list[Tensor]:
    """It runs several times for each operator, for which `tree_leaves` is too slow."""
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list | tuple)
    return [tensor for part in parts for tensor in tensors_in(part)] if is_container else []

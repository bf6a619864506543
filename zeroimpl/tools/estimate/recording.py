"""Making a tape, by watching a forward and a backward: the modules, the weights, every tensor."""

import weakref
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from zeroimpl.engine.cpu_gradients import LinearHistory, is_large_linear, is_plain
from zeroimpl.tools.estimate.op_trace import Act, OpEvent, Tape
from zeroimpl.tools.estimate.repeats import RepeatedBlocks
from zeroimpl.torch_private import cast_source, in_backward, view_base


class _Saved(NamedTuple):
    tensor: Tensor
    name: str | None = None
    cast: int = 0


class Recorder(TorchDispatchMode):
    """It leaves its hooks on the model, and takes each gradient away as the engine does."""

    def __init__(
        self, model: nn.Module, runs: Collection[RepeatedBlocks] = (), short_cuts: bool = False
    ) -> None:
        """With `short_cuts`, gradients take the ways of `engine/cpu_gradients.py`."""
        super().__init__()
        self._tape: Tape = []
        self._names = {p.untyped_storage(): name for name, p in model.named_parameters()}
        self._sizes: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        self._level = self._peak = 0
        for buffer in model.buffers():
            self._count(buffer)
        for path, module in model.named_modules():
            if any(True for _ in module.parameters()):
                self._hook(path, module, short_cuts)
        for path in (path for run in runs for path in (run.first, run.sample)):
            model.get_submodule(path).register_forward_hook(partial(self._await_return, path))
        for name, param in model.named_parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(partial(self._deliver, name))

    def record(self, forward: Callable[[], Tensor]) -> Tape:
        """`forward` returns the loss."""
        with self:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                loss = forward()
            self._note(Act.TURN)
            loss.backward()
            self._note(Act.END)
        return self._tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = {tensor.untyped_storage() for tensor in tensors_in([args, kwargs])}
        result = func(*args, **(kwargs or {}))
        recomputes = torch.is_grad_enabled()
        if (recomputes or not in_backward()) and _reads_values(func):
            for name in sorted(filter(None, map(self._names.get, inputs))):
                if not self._tape or self._tape[-1][:2] != (Act.ON_DEMAND, name):
                    self._note(Act.ON_DEMAND, name)
        for tensor in tensors_in(result):
            if tensor.untyped_storage() not in inputs:
                self._count(tensor)
        return result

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

    def _note(self, act: Act, name: str = "", cast: int = 0) -> None:
        self._tape.append(OpEvent(act, name, self._peak, self._level, cast))
        self._level = self._peak = 0

    def _hook(self, path: str, module: nn.Module, short_cuts: bool) -> None:
        module.register_forward_pre_hook(lambda *_: self._note(Act.ENTER, path))
        module.register_forward_hook(lambda *_: self._note(Act.LEAVE, path), always_call=True)
        if short_cuts and is_plain(module, nn.Embedding):
            module.register_forward_hook(self._divert, prepend=True)
        if short_cuts and is_large_linear(module):
            module.register_forward_hook(self._divert_product, prepend=True)

    def _divert_product(self, module: Any, args: Any, output: Tensor) -> Tensor | None:
        if not (args and output.requires_grad and output.dtype == torch.float32):
            return None
        offer = partial(self._deliver_unmade, self._names[module.weight.untyped_storage()])
        return LinearHistory.apply(args[0], module.weight, module.bias, [output.detach()], offer)

    def _divert(self, module: Any, args: Any, output: Tensor) -> None:
        if output.grad_fn is not None and args and not module.scale_grad_by_freq:
            name = self._names[module.weight.untyped_storage()]
            output.grad_fn.register_prehook(partial(self._deliver_unmade, name))

    def _deliver_unmade(self, name: str, grads: Any) -> tuple[None]:
        self._note(Act.DELIVER, name)
        return (None,)

    def _deliver(self, name: str, param: Tensor) -> None:
        if param.grad is not None:
            self._note(Act.DELIVER, name)
            param.grad = None

    def _await_return(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if not in_backward():
            next(tensors_in(output)).register_hook(lambda _: self._note(Act.RETURN, path))

    def _pack(self, tensor: Tensor) -> _Saved:
        name, cast = self._names.get(tensor.untyped_storage()), 0
        if name is None and (source := cast_source(view_base(tensor))) is not None:
            name = self._names.get(source.untyped_storage())
            cast = self._forget(self._sizes[tensor.untyped_storage()]) if name else 0
        if name is not None:
            self._note(Act.SAVE, name, cast)
        return _Saved(tensor if name else tensor.detach(), name, cast)

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.name is not None:
            self._note(Act.READ, saved.name, saved.cast)
        return saved.tensor


def _reads_values(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return func.namespace != "prim" and not (name.startswith("new_") or name.endswith("_like"))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)

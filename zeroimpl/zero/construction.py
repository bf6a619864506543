"""Sharding parameters while their modules are being built, inside a `zero.Init` block.

Torch has global hooks for the registration of a parameter and of a submodule, but none for the end
of a constructor. So a module's parameters wait, whole, until something else is registered:

    self.up = nn.Linear(4, 8)      `weight` and `bias` are registered, and Linear initialises them;
                                   then `up` is registered, so both are sharded
    nn.init.eye_(self.up.weight)   gathers on demand, runs on the whole tensor, and each rank keeps
                                   its slice of the result

The moment of sharding thus affects only memory, and never the values. A quantized weight is sharded
as its parts (see Note [Parts]), and stacked experts are never whole (see Note [Stacks]).
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from zeroimpl.config import Config
from zeroimpl.device.available import available_host_bytes
from zeroimpl.distributed.control_group import PeerError
from zeroimpl.monitor.capacity import gigabytes
from zeroimpl.schedule.agreement import Facts, agree, barrier_exchange, fail_together
from zeroimpl.schedule.schedule import OutOfStepError
from zeroimpl.sharding.adapters import plain_tensors
from zeroimpl.sharding.parameters.aliasing import find_ties, laid_out_alike
from zeroimpl.sharding.parameters.classes import move_out
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.parameters.raw import memory_of
from zeroimpl.sharding.precision import Precision
from zeroimpl.torch_private import storage_users
from zeroimpl.zero.init_runtime import InitRuntime, can_shard, describe, has_whole_parts, is_packed

T = TypeVar("T")
PURPOSE = "building a model under zero.Init"
_HEADROOM = 2**29  # bytes of host memory that must stay free

current: ContextVar["Construction | None"] = ContextVar("construction", default=None)
"""The innermost construction of this thread. Torch's hooks fire for all threads."""


class Cast(NamedTuple):
    """The dtype that parameters get when the block ends, and the config that keeps some in fp32."""

    dtype: torch.dtype
    config: Config

    def precision(self, model: nn.Module) -> Precision:
        fp16 = self.config.fp16.model_copy(update={"enabled": self.dtype == torch.float16})
        precision = Precision(self.config.model_copy(update={"fp16": fp16}), model)
        precision.dtype = self.dtype
        return precision


class Construction:
    """The state of an outermost `Init` block, which nested blocks on the same ranks share.

    `Init` makes one, and keeps it `running` for the block. It owns the registration hooks, and
    hands each parameter to its `InitRuntime`. Before it does, all ranks check that they have built
    the same one. A parameter goes through these states:

        whole, in a waiting module -> sharded, in the dtype it was built in -> cast, at the end
    """

    def __init__(self, runtime: InitRuntime, cast: Cast | None) -> None:
        self.runtime, self._cast = runtime, cast
        self._waiting: dict[int, nn.Module] = {}
        """By id, the modules that may have parameters that are still whole."""
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._casts: dict[int, Cast | None] = {}  # by the number of each unit made so far
        self._displaced = False  # a sharded parameter has been replaced, as tying weights does
        self._tied: set[nn.Parameter] = set()
        self._loaded: list[tuple[nn.Module, str]] | None = None
        """Inside `loading`, the parameters that were registered and are not sharded yet."""
        self._checked_bytes = _HEADROOM // 16
        self._agreeing = False  # an error from inside `agree` has reached the peers already

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hook all registrations for the length of a block, and shard and cast all at its end."""
        token, self.runtime.on_copy = current.set(self), self._on_copy
        try:
            with (
                register_module_parameter_registration_hook(self._on_parameter),
                register_module_module_registration_hook(self._on_module),
            ):
                yield
        except Exception as error:
            if not self._agreeing and not isinstance(error, PeerError | OutOfStepError):
                # Peers wait in the `agree` for their next parameter. This vote makes them raise.
                barrier = barrier_exchange(self.runtime.passes, PURPOSE)
                with suppress(Exception), fail_together(barrier, PURPOSE):
                    raise
            raise
        finally:
            current.reset(token)
            self.runtime.on_copy = None
        self._finish()

    @contextmanager
    def nested(self, cast: Cast | None) -> Iterator[None]:
        """Run an inner block, whose parameters get a dtype of their own if `cast` names one."""
        self._shard_waiting()
        outer, self._cast = self._cast, cast or self._cast
        try:
            yield
            self._shard_waiting()
        finally:
            self._cast = outer

    def take(self, tree: nn.Module) -> None:
        """Shard all that is whole in a tree, even what no hook has seen, as after `to_empty`."""
        for module in tree.modules():
            self._waiting[id(module)] = self._seen[id(module)] = module
        self._shard_waiting()

    # For a loader, which `pretrained.py` wraps

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Leave the parameters that a block registers to `shard_loaded`, which also ends it.

        They must have the same values on all ranks, and nothing may edit them through a view.
        """
        self._shard_waiting()
        self._loaded = []
        try:
            yield
            self.shard_loaded()
        finally:
            self._loaded = None

    def shard_loaded(self) -> None:
        """Shard what has been registered since the last call. A plain weight is not sent."""
        if not self._loaded:
            return
        places = {module.get_parameter(name): (module, name) for module, name in self._loaded}
        self._loaded.clear()
        names = {param: _short_name(*place) for param, place in places.items()}
        self._agree(names)
        for param, name in names.items():
            if is_packed(param):  # Transformers may not have frozen it yet
                self.runtime.shard_packed(name, places[param][0], param)
            elif _is_whole(param):
                self._casts[self.runtime.shard_alike(name, param).number] = self._cast
        self.runtime.free_memory()

    def shard_unfilled(self, name: str, param: nn.Parameter) -> None:
        """Give a parameter on the meta device a shard of zeros, for the loader to fill."""
        self._casts[self.runtime.add_parameter(name, param, param).number] = self._cast

    def agree_on(self, prepare: Callable[[], tuple[T, Facts]]) -> T:
        """Call `agree` in such a way that `running` does not report its error a second time."""
        self._agreeing = True
        result = agree(self.runtime.passes, PURPOSE, prepare)
        self._agreeing = False
        return result

    # Hooks

    def _on_parameter(self, module: nn.Module, name: str, param: nn.Parameter) -> None:
        """Shard the other modules' parameters. This module may not have initialised its own yet."""
        if current.get() is not self:
            return
        self._seen[id(module)] = module
        if self._loaded is not None:
            self._loaded.append((module, name))
        else:
            old = dict(module.named_parameters(recurse=False)).get(name)
            self._displaced |= old is not None and old is not param and param_info(old) is not None
            self._waiting.pop(id(module), None)
            self._shard_waiting()
            self._waiting[id(module)] = module

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if current.get() is self and child is not None:
            self._seen[id(parent)] = parent
            if self._loaded is None:
                self.take(child)

    def _on_copy(self, name: str, copy: nn.Parameter) -> None:
        """Shard a deep copy of a sharded parameter at once, since no registration follows."""
        if current.get() is self:
            self.runtime.free_memory()
            self._agree({copy: name})
            self._shard(name, copy)

    # Sharding

    def _shard_waiting(self, last: bool = False) -> None:
        self.runtime.free_memory()
        places = {
            param: (module, name)
            for module in self._waiting.values()
            for name, param in module.named_parameters(recurse=False)
            if _is_whole(param) and param not in self._tied
        }
        names = {param: _short_name(*place) for param, place in places.items()}
        if names or last:
            self._agree(names, last)
            # If the script holds a view of a parameter, an edit through it would miss the shard.
            # So the parameter stays whole until the view is gone on all ranks, or the block ends.
            aliased = [not last and _has_view(param) for param in names]
            everyone = self.runtime.passes.control.exchange(aliased)
            for (param, name), *flags in zip(names.items(), *everyone, strict=True):
                if is_packed(param):
                    self.runtime.shard_packed(name, places[param][0], param)
                elif not any(flags):
                    self._shard(name, param)
        self._waiting = {
            key: module
            for key, module in self._waiting.items()
            if any(map(_is_whole, module.parameters(recurse=False)))
        }

    def _shard(self, name: str, param: nn.Parameter) -> None:
        self._casts[self.runtime.shard(name, param, param.detach()).number] = self._cast

    def _agree(self, names: dict[nn.Parameter, str], last: bool = False) -> None:
        """Raise on all ranks unless all are about to shard the same parameters, and have memory."""
        facts = {
            f"parameter {number}": f"{name} {describe(param)}"
            for number, (param, name) in enumerate(names.items(), start=len(self._casts) + 1)
        }
        facts["the block"] = "at its end" if last else "still open"
        facts["the final dtype"] = str(self._cast and self._cast.dtype)

        def check() -> tuple[None, Facts]:
            self._check_memory(sum(part.nbytes for p in names for _, part in plain_tensors(p)))
            return None, facts

        self.agree_on(check)

    def _check_memory(self, incoming_bytes: int) -> None:
        """Raise before the host runs out of memory. The model's size is not known in advance."""
        resources = self.runtime.resources
        kinds = ("host", "device") if resources.device.is_cpu else ("host",)
        held = resources.stores.bytes(*kinds).total()
        if held > self._checked_bytes:
            self._checked_bytes = held + _HEADROOM // 16
            if (available := available_host_bytes()) < incoming_bytes + _HEADROOM:
                raise MemoryError(
                    f"Host memory is running out: this rank's shards take {gigabytes(held)} so "
                    f"far, and {gigabytes(available)} is left. Give Init a config whose "
                    'offload_param has "device": "nvme" and a low max_in_cpu.'
                )

    # At the end of the block

    def _finish(self) -> None:
        self._waiting.update(self._seen)  # a parameter may have become whole again
        self._keep_ties_whole()
        self._shard_waiting(last=True)
        if self._displaced:
            gc.collect()  # a replaced parameter and its unit are a reference cycle
        modules = list(self._seen.values())
        children = {id(child) for module in modules for child in module.children()}
        for root in modules:
            if id(root) not in children:
                self._cast_tree(root)

    def _keep_ties_whole(self) -> None:
        """Unshard parameters that share their memory, since only an engine can keep them tied."""
        params = (param for module in self._seen.values() for param in module.parameters(False))
        for tie in find_ties(dict.fromkeys(params)):
            first = memory_of(tie[0])
            dtype = self._cast.dtype if self._cast and first.is_floating_point() else first.dtype
            views = laid_out_alike(tie, first.new_empty(0, dtype=dtype))
            values = [view.copy_(memory_of(param)) for param, view in zip(tie, views, strict=True)]
            for param, value in zip(tie, values, strict=True):
                move_out(param, value)
            self._tied.update(tie)

    def _cast_tree(self, root: nn.Module) -> None:
        """Cast the shards. Only now do parameters have the full names that keep some in fp32."""
        precisions: dict[int, Precision] = {}
        for name, param in root.named_parameters():
            info = param_info(param)
            empty = not nn.parameter.is_lazy(param) and not param.is_meta and not param.numel()
            cast = self._casts.pop(info.unit.number, None) if info else empty and self._cast
            if not cast:
                continue
            if id(cast) not in precisions:
                precisions[id(cast)] = cast.precision(root)
            dtype = precisions[id(cast)].of_parameter(name, param)
            if empty:
                param.data = param.data.to(dtype)
            else:
                self.runtime.cast(param, dtype)


def _is_whole(param: nn.Parameter) -> bool:
    if is_packed(param):
        return not param.requires_grad and has_whole_parts(param)
    return param_info(param) is None and can_shard(param) and not param.is_meta


def _has_view(param: nn.Parameter) -> bool:
    return not is_packed(param) and storage_users(param.untyped_storage()) > 2


def _short_name(module: nn.Module, name: str) -> str:
    return f"{type(module).__name__}.{name}"

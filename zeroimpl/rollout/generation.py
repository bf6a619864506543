"""Generating with weights that are gathered once, and not for every token.

Note [Generation]
    Each token is a forward, and so at stage 3 it gathers the whole model. A generation first holds
    as many units as its budget allows, in a pass of its own. If that is all of them, the forwards
    need no peer, and the blocks' hooks are taken off, since they would have nothing to do.

        rank 0     gather | token  token | serves rank 1 .. | goes on
        rank 1     gather | token  token   token  token     | goes on

    A unit that is left out is gathered for each token, so a rank that has finished must go on
    serving its peers. It waits in `PassManager.catch_up`, which is no barrier: a peer that is in
    any other call of the engine counts as finished. So ranks need not generate equally often.

    The ranks that begin together take the least of their budgets, in the vote that opens the pass.
    Otherwise one might need a gather from a peer that holds everything, and that is already in a
    collective of the script's for the same token.

    Of split parameters, a generation holds the local tensors. Each token then needs the peers at
    every stage, so a rank that has finished waits before it drops its units, and helps: see
    Note [Model collectives]. Transformers keeps ranks together only at stage 3, so the `generate`
    of a model with split parameters always runs as a generation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, update_wrapper
from inspect import signature
from typing import Any

from torch import nn

from zeroimpl.checkpoint.lora import find_lora
from zeroimpl.config import Config
from zeroimpl.rollout.exported import transformers_model
from zeroimpl.rollout.merged_lora import merged_lora
from zeroimpl.rollout.reading import has_split_parameters
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding import call_scope
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.torch_private import is_compiled

_NO_MODULE = -1
"""In the key of the pass that gathers, where a forward's key has the number of its module."""


class Generation:
    """Runs the generations of one engine's model: see Note [Generation]. The engine owns it."""

    def __init__(self, runtime: Runtime, model: nn.Module, config: Config) -> None:
        self._runtime, self._model, self._config = runtime, model, config
        self._is_running = False
        self._is_split = has_split_parameters(model)
        patched = [m for m in model.modules() if _generates(type(m)) and has_split_parameters(m)]
        if config.hybrid_engine.enabled and _generates(model) and model not in patched:
            patched.append(model)
        for module in patched:
            runtime.other_hooks[module, "generate"] = _GeneratePatch(self, module)

    def generate(self, owner: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `method`, which is the `generate` of the module `owner`, inside `running`."""
        if (self._runtime.stage == 3 or self._is_split) and _takes_synced_gpus(owner):
            kwargs["synced_gpus"] = False  # its all-reduce could wait for a rank that needs this
        with self.running():
            return method(*args, **kwargs)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep weights gathered for a `with` block, and then wait for the peers that need any."""
        runtime, passes = self._runtime, self._runtime.passes
        passes.recover()
        if self._is_running or runtime.in_pass():  # the outer call decides what stays gathered
            yield
            return
        runtime.check_weights()
        with self._local_pass():
            has_peers = not runtime.gatherer.holds_everything
        self._is_running = True
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_running", False)
            if has_peers and not self._is_split:
                stack.push(self._wait_for_peers)
            self._prepare(stack, is_gathered=not has_peers)
            if has_peers and self._is_split:
                stack.push(self._wait_for_peers)
            stack.callback(call_scope.unwind, len(call_scope.running))
            yield
        hybrid = self._config.hybrid_engine
        if hybrid.enabled and hybrid.release_inference_cache:
            runtime.free_buffers()
            runtime.resources.device.free_cache()

    def _wait_for_peers(self, error: type[BaseException] | None, *_: Any) -> None:
        """Serve the ranks that are still generating, unless the job is ending."""
        runtime = self._runtime
        is_ending = error is not None and issubclass(error, KeyboardInterrupt | SystemExit)
        if not is_ending and runtime.passes.control.failure is None and not runtime.closed:
            runtime.passes.catch_up()

    def _prepare(self, stack: ExitStack, is_gathered: bool) -> None:
        """Gather, take the hooks off and merge, as far as the budget goes. `stack` undoes that."""
        runtime, model = self._runtime, self._model
        loras = find_lora(model) if self._config.zeroimpl.generation.merge_lora else {}
        units = [unit if is_gathered else unit.local for unit in runtime.units.values()]
        is_gathered |= all(unit.plan.persistent for unit in units)
        room = self._budget() if loras or not is_gathered else 0
        with self._local_pass():
            if not is_gathered:
                room = runtime.passes.open_offering("beginning to generate", room)
            held = units if is_gathered else self._units_within(units, room)
            stack.callback(self._drop, held)
            would_round = runtime.resources.comm.topology.quantizes_weights
            runtime.gatherer.hold(held, called=False, exact=would_round)
        fits = len(held) == len(units)
        # A graph is tied to its hooks, and a split layer needs them to begin a pass.
        if fits and not (self._is_split or any(map(is_compiled, model.modules()))):
            stack.enter_context(
                runtime.hooked.without_inner_hooks(transformers_model(model) or model)
            )
        if loras:
            room -= 0 if is_gathered else sum(map(_gathered_bytes, units))
            stack.enter_context(merged_lora(model, loras, room if fits else 0))

    def _drop(self, units: Sequence[Unit]) -> None:
        with self._local_pass():
            self._runtime.gatherer.drop(units)

    def _local_pass(self) -> AbstractContextManager[None]:
        """Return a pass that involves peers only if it gathers.

        A unit that was held between passes would count as edited, and be written back to its shard.
        """
        runtime = self._runtime
        return runtime.passes.during(PassKind.INFERENCE, (runtime.number, _NO_MODULE))

    def _budget(self) -> int:
        """Return the bytes that gathered and merged weights may take."""
        hybrid, limit = self._config.hybrid_engine, self._config.zeroimpl.generation
        if hybrid.enabled and not hybrid.pin_parameters:
            return 0
        if limit.max_gathered_bytes is not None:
            return limit.max_gathered_bytes
        resources = self._runtime.resources
        return (resources.device.available() + resources.pool.idle_bytes) // 2

    def _units_within(self, units: Sequence[Unit], room: int) -> list[Unit]:
        """Choose the units to hold, in the plan's order.

        Tied units come first, since a forward keeps them throughout in any case. Then come the
        smallest, which save the most collectives for their bytes.
        """
        runtime, config = self._runtime, self._config
        elements = float("inf")
        limit = config.zero_optimization.max_live_parameters
        asked = config.hybrid_engine.enabled or config.zeroimpl.generation.max_gathered_bytes
        if not asked and limit is not None:
            total = sum(unit.numel for unit in units if not unit.plan.persistent)
            elements = limit if total <= limit else runtime.gatherer.budget.for_reuse
        chosen = {unit for unit in units if unit.plan.persistent}
        for unit in sorted(units, key=lambda unit: (not unit.plan.tied, _gathered_bytes(unit))):
            if unit not in chosen and _gathered_bytes(unit) <= room and unit.numel <= elements:
                chosen.add(unit)
                room, elements = room - _gathered_bytes(unit), elements - unit.numel
        return [unit for unit in units if unit in chosen]


def _generates(owner: object) -> bool:
    return callable(getattr(owner, "generate", None))


def _takes_synced_gpus(model: nn.Module) -> bool:
    method = getattr(type(transformers_model(model)), "generate", None)
    return method is not None and "synced_gpus" in signature(method).parameters


def _gathered_bytes(unit: Unit) -> int:
    return 0 if unit.plan.persistent else unit.layout.numel * unit.plan.dtype.itemsize


class _GeneratePatch:
    """Stands for `model.generate` until `remove`. In a copy or a pickle, it is the original."""

    def __init__(self, generation: Generation, model: Any) -> None:
        if isinstance(earlier := vars(model).get("generate"), _GeneratePatch):
            earlier.remove()
        self._original, self._was_own = model.generate, "generate" in vars(model)
        self._generation, self._model = generation, model
        update_wrapper(self, self._original, updated=())
        vars(model)["generate"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._generation.generate(self._model, self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._original,)

    def remove(self) -> None:
        attributes = vars(self._model)
        if attributes.get("generate") is self:
            del attributes["generate"]
            attributes.update({"generate": self._original} if self._was_own else {})

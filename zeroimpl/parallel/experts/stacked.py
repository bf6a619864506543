"""The forward of a split mixture whose experts are stacked in 3-D weights, as in Transformers.

For T tokens of width H that choose K experts each, of which R rows arrive on this rank:

    hidden (T, H) --sort by expert--> (T K, H) --dispatch--> (R, H) --sort by local expert-->
    up, activation, down --unsort--> (R, H) --combine--> (T K, H) --unsort, weigh, add--> (T, H)

No token is dropped. The host waits for the device once, to learn how many rows go to each expert.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeroimpl.distributed.mesh import EXPERT
from zeroimpl.parallel.experts.exchange import TokenExchange, Trip
from zeroimpl.parallel.experts.grouped import Groups, grouped_linear
from zeroimpl.parallel.experts.loans import Loans, least_gain
from zeroimpl.parallel.experts.shared import SharedExperts, values_of
from zeroimpl.parallel.replaced_forward import ReplacedForward
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.placement import Placement
from zeroimpl.sharding.split.unit import local_tensor, runs_split
from zeroimpl.torch_private import after_backward, uncompiled

_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
_PLAIN_IMPLEMENTATIONS = (None, "eager", "auto", "batched_mm", "grouped_mm")
"""Transformers' names for the arithmetic that `_run_grouped` does too."""
_DECORATOR = "transformers.integrations.moe"
"""The module of `use_experts_implementation`."""


class Factors(NamedTuple):
    """A term `left @ right` of low rank, which has the shape of a local tensor."""

    left: Tensor
    right: Tensor


class StackedExperts:
    """Splits one module of experts. It is a `SplitLayer`, which replaces the module's forward.

    Args:
        shared: the block's shared experts, if they can compute while the tokens travel.
    """

    def __init__(
        self, path: str, module: Any, ways: int, shared: SharedExperts | None = None
    ) -> None:
        self._path, self._module, self._ways, self._shared = path, module, ways, shared
        self._params: dict[str, nn.Parameter] = dict(module.named_parameters(recurse=False))
        self._first = next(iter(self._params.values()))
        self._experts = len(self._first)
        placement = Placement.evenly(EXPERT, ways, self._experts, path)
        self.placements = dict.fromkeys(self._params.values(), placement)
        self._least_gain = least_gain(self._params.values())
        self._terms: Mapping[str, Sequence[Factors]] = {}

    @property
    def token_width(self) -> int:
        if "down_proj" in self._params:
            return self._params["down_proj"].shape[2 if self._module.is_transposed else 1]
        return self._module.config.hidden_size

    def apply(self, runtime: Runtime) -> None:
        sizes = self._experts, self._ways
        exchange = TokenExchange(runtime, self._path, *sizes, self.run_empty, lends=True)
        self._exchange, self._device = exchange, runtime.resources.device.where
        self._passes = runtime.passes
        self.mine = slice(exchange.first_expert, exchange.first_expert + exchange.local_experts)
        self._replaced = ReplacedForward(self._module, self._forward)
        runtime.other_hooks[self._module, "split"] = self._replaced
        self.used_for_peers = exchange.weightless.used_for_peers
        self.used_for_peers.update(p for c in self._module.children() for p in c.parameters())
        if self._shared is not None:
            self._shared.apply(runtime, exchange.settle)

    @contextmanager
    def adding(self, terms: Mapping[str, Sequence[Factors]]) -> Iterator[None]:
        """Compute as if these terms were added to the local tensors that they name, for a block."""
        before, self._terms = self._terms, terms
        try:
            yield
        finally:
            self._terms = before

    @uncompiled
    def _forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._shared is not None:
            args, kwargs = values_of((args, kwargs))
        if not self.runs_split():
            return self._replaced.original(*args, **kwargs)
        hidden, index, weights = self._arguments(args, kwargs)
        chosen, by_expert = _Sorting.of(index.flatten())
        firsts = torch.searchsorted(chosen, torch.arange(self._experts + 1, device=chosen.device))
        counts = firsts.diff().cpu()  # `bincount` would wait for the device once more
        if counts.sum() != len(chosen):
            raise ValueError(
                f"The router of {self._path} has chosen an expert outside 0 to "
                f"{self._experts - 1}. To leave a choice out, give it a weight of zero."
            )
        rows = by_expert.sort(hidden, copies=index.shape[1])
        local: dict[str, Tensor] = {name: local_tensor(p) for name, p in self._params.items()}
        exchange, loans = self._exchange, None
        # A rank that helps its peers may itself be waiting in a call of this block.
        shared = None if self._passes.is_helping else self._shared

        rows, routes = exchange.enter_dispatch(rows, counts, self._weights(), self._offer(rows))
        if exchange.lends:
            loans = Loans.agreed(exchange.rank, routes, local, rows)
        trip = exchange.start_dispatch(*((rows, routes) if loans is None else loans.pack(rows)))
        if shared is not None:
            shared.while_sending()
        with exchange.weightless.tolerated():
            if loans is None:
                rows = self._compute(trip.finish(), routes.by_expert, local)
            else:
                rows, routes = self._compute_with_loans(trip.finish(), loans, local), loans.back
        trip = exchange.start_combine(rows, routes)
        finish = partial(_weighted_sum, trip, loans, by_expert, weights.clone(), hidden.dtype)
        return finish() if shared is None else shared.after_shared(finish)

    def _weights(self) -> Iterator[Tensor]:
        """Yield all that the running call multiplies tokens by, LoRA's factors included."""
        yield from self._module.parameters()
        yield from (factor for each in self._terms.values() for term in each for factor in term)

    def _offer(self, rows: Tensor) -> int:
        """Return what a loan must gain, or 0 if rows of this dtype cannot carry a whole expert."""
        if not self._exchange.lends or self._terms or not self._has_plain_arithmetic():
            return 0
        has_norm = getattr(self._module, "has_post_expert_norm", False)
        fits = not has_norm and all(param.dtype == rows.dtype for param in self._params.values())
        return self._least_gain * torch.get_num_threads() if fits else 0

    def runs_split(self) -> bool:
        """It does not if other tensors stand for the parameters, as under `functional_call`."""
        own = vars(self._module)["_parameters"]
        is_intact = all(own.get(name) is param for name, param in self._params.items())
        return is_intact and all(map(runs_split, self._params.values()))

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Put keyword arguments in their places, under the class's names or the usual ones."""
        values = args
        if kwargs:
            kinds = (kind for kind in type(self._module).__mro__ if issubclass(kind, nn.Module))
            known = [_ARGUMENTS, *([*inspect.signature(k.forward).parameters][1:] for k in kinds)]
            names = next((names for names in known if {*names[len(args) :]} == {*kwargs}), ())
            values = (*args, *(kwargs[name] for name in names[len(args) :]))
        if len(values) != 3 or len(args) + len(kwargs) != 3:
            raise TypeError(
                f"Under expert parallelism, {self._path} takes exactly {', '.join(_ARGUMENTS)}."
            )
        return values

    @torch.no_grad()
    def run_empty(self) -> None:
        """Run on no tokens, for the sake of the peers."""
        module, device = self._module, self._device
        hidden = torch.empty(0, self.token_width, dtype=self._first.dtype, device=device)
        module(hidden, hidden.new_empty(0, 1, dtype=torch.int64), hidden.new_empty(0, 1))

    # On the rank that has the experts

    def _compute_with_loans(
        self, arrived: Tensor, loans: Loans, local: dict[str, Tensor]
    ) -> Tensor:
        rows, kept, borrowed = loans.unpack(arrived)
        groups = Groups.of(loans.kept, kept.device)
        ids = torch.repeat_interleave(kept.new_tensor(loans.kept, dtype=torch.int64))
        of_kept = self._run_grouped(kept, ids, borrowed, groups).to(kept.dtype)
        return loans.join(self._compute(rows, loans.by_expert, local, is_last=False), of_kept)

    def _compute(
        self, arrived: Tensor, counts: Tensor, weights: dict[str, Tensor], is_last: bool = True
    ) -> Tensor:
        """Return a result for each row, of which `counts[r, e]` are from rank r for expert e."""
        device, (ranks, experts) = arrived.device, counts.shape
        repeats = counts.flatten().to(device, non_blocking=True)
        ids = torch.arange(experts, device=device).repeat(ranks)
        ids = ids.repeat_interleave(repeats, output_size=len(arrived))
        if not self._has_plain_arithmetic():
            return self._run_own_forward(arrived, ids, weights).to(arrived.dtype)
        for name, terms in self._terms.items():
            if weights[name].ndim != 3:  # `_run_grouped` keeps the others apart
                weights[name] = _with_terms(weights[name], terms)
        ids, by_expert = _Sorting.of(ids)
        groups = Groups.of(counts.sum(0).tolist(), device, is_last)
        rows = self._run_grouped(by_expert.sort(arrived), ids, weights, groups)
        return by_expert.unsort(rows.to(arrived.dtype))

    def _has_plain_arithmetic(self) -> bool:
        """Tell whether the module's flags say all that its forward does. A script may change that.

        A patch, or a kernel that the config names, may do anything.
        """
        module = self._module
        implementation = getattr(module.config, "_experts_implementation", None)
        weights = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
        biases = [f"{name}_bias" for name in weights if module.has_bias]
        return (
            _flags_describe_forward(type(module))
            and self._replaced.earlier is None
            and implementation in _PLAIN_IMPLEMENTATIONS
            and self._params.keys() == {*weights, *biases}
        )

    def _run_grouped(
        self, rows: Tensor, ids: Tensor, weights: dict[str, Tensor], groups: Groups
    ) -> Tensor:
        """Apply the experts to rows that are sorted by `ids`, their local experts."""
        module = self._module

        def linear(rows: Tensor, name: str) -> Tensor:
            product = partial(grouped_linear, groups=groups, transposed=module.is_transposed)
            result = product(rows, weights[name])
            for term in self._terms.get(name, ()):
                first, second = term if module.is_transposed else reversed(term)
                result.add_(product(product(rows, first), second))
            return result.add_(weights[f"{name}_bias"][ids]) if module.has_bias else result

        if module.has_gate:
            rows = module._apply_gate(linear(rows, "gate_up_proj"))
        else:
            rows = module.act_fn(linear(rows, "up_proj"))
        rows = linear(rows, "down_proj")
        if getattr(module, "has_post_expert_norm", False):  # whose own weights are not split
            rows = module._apply_post_expert_norm(rows, ids + self.mine.start)
        return rows

    def _run_own_forward(self, rows: Tensor, ids: Tensor, weights: dict[str, Tensor]) -> Tensor:
        """Run the module's own forward, as if it had only the local experts and a token chose one.

        A row of zeros goes along, since a forward without rows may build no autograd graph. The
        module is local in backward too, where a checkpoint inside it reads the weights again.
        """
        is_trained = any(weight.requires_grad for weight in self._weights())
        rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1], requires_grad=is_trained)])
        ids = torch.cat([ids, ids.new_zeros(1)])
        as_local = partial(self._as_local_module, weights, self._terms)
        with as_local():
            result = self._replaced.original(rows, ids[:, None], rows.new_ones(len(rows), 1))[:-1]
        _during_backward(as_local, result, rows)
        return result

    @contextmanager
    def _as_local_module(
        self, local: dict[str, Tensor], terms: Mapping[str, Sequence[Factors]]
    ) -> Iterator[None]:
        """A child's weight with a row for each expert, such as a norm's, keeps the local rows."""
        module = self._module
        weights = {name: _with_terms(weight, terms.get(name, ())) for name, weight in local.items()}
        tables = [(vars(m)["_parameters"], m is module) for m in module.modules()]
        swaps: list[tuple[dict[str, Any], str, Any, Any]] = [
            (table, name, param, weights[name] if is_own else param[self.mine])
            for table, is_own in tables
            for name, param in table.items()
            if param is not None and (is_own or (param.ndim > 1 and len(param) == self._experts))
        ]
        swaps.append((vars(module), "num_experts", self._experts, self._exchange.local_experts))
        try:
            for table, name, _, part in swaps:
                table[name] = part
            yield
        finally:
            for table, name, whole, _ in swaps:
                table[name] = whole


def _flags_describe_forward(kind: type) -> bool:
    """Transformers promises that for the forward that its decorator has put on a class.

    So does a class of another origin whose own body has both the gate and the forward. One that
    replaces Transformers' forward, in a subclass or by assignment, promises nothing.
    """
    owners = [each for each in kind.__mro__ if "forward" in vars(each)]
    forwards = [vars(each)["forward"] for each in owners]
    # `functools.wraps` copies a function's names, but not its globals.
    decorated = [getattr(f, "__globals__", {}).get("__name__") == _DECORATOR for f in forwards]
    if any(decorated):
        return decorated[0]
    is_own = getattr(forwards[0], "__qualname__", "") == f"{owners[0].__qualname__}.forward"
    return is_own and "_apply_gate" in vars(owners[0]) and not hasattr(forwards[0], "__wrapped__")


def _with_terms(weight: Tensor, terms: Sequence[Factors]) -> Tensor:
    return sum((left @ right for left, right in terms), weight)


def _during_backward(
    context: Callable[[], AbstractContextManager[None]], result: Tensor, source: Tensor
) -> None:
    """Have a generator's `context` open while autograd goes from `result` back to `source`.

    Only the running backward keeps it alive. So if that raises, the generator is closed too.
    """
    opened: weakref.WeakSet[ExitStack] = weakref.WeakSet()

    def enter(_: object) -> None:
        opened.add(stack := ExitStack())
        after_backward(stack.close)
        with torch.enable_grad():
            stack.enter_context(context())

    def leave(_: object) -> None:
        for stack in opened:
            stack.close()

    if result.grad_fn is not None and source.grad_fn is not None:
        result.grad_fn.register_prehook(uncompiled(enter))
        source.grad_fn.register_prehook(uncompiled(leave))


def _weighted_sum(
    trip: Trip, loans: Loans | None, by_expert: "_Sorting", weights: Tensor, dtype: torch.dtype
) -> Tensor:
    """Wait for the experts' results, and add up each token's by the router's weights."""
    rows = by_expert.unsort(trip.finish() if loans is None else loans.by_experts(trip.finish()))
    return (rows.view(*weights.shape, rows.shape[1]) * weights[..., None]).sum(1).to(dtype)


class _Sorting:
    """The permutation that sorts some keys, and its inverse."""

    def __init__(self, order: Tensor) -> None:
        self._order = order
        places = torch.arange(len(order), device=order.device)
        self._inverse = torch.empty_like(order).scatter_(0, order, places)

    @classmethod
    def of(cls, keys: Tensor) -> tuple[Tensor, "_Sorting"]:
        keys, order = keys.sort(stable=True)
        return keys, cls(order)

    def sort(self, rows: Tensor, copies: int = 1) -> Tensor:
        """Sort rows, each of which has `copies` neighbouring keys."""
        return _Permute.apply(rows, self._order, self._inverse, copies)

    def unsort(self, rows: Tensor) -> Tensor:
        return _Permute.apply(rows, self._inverse, self._order, 1)


class _Permute(torch.autograd.Function):
    """Indexing whose backward is a gather too. torch's adds, which is slow or not reproducible."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.reverse, ctx.copies = (inverse, order, 1), copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = _Permute.apply(grad, *ctx.reverse)
        if ctx.copies > 1:
            grad = grad.view(len(grad) // ctx.copies, ctx.copies, grad.shape[1]).sum(1)
        return grad, None, None, None

"""Which optimizers give the same result on flat pieces as on whole tensors.

Adafactor, 8-bit Adam or another library's LAMB runs on pieces without complaint, and gives wrong
weights. So an optimizer that zeroimpl does not know is tried when the engine is built, on replicas
and with made-up parameters and gradients that are the same on all ranks.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroimpl.optim.foreign.trial import (
    PiecesRun,
    TrialSample,
    WholeRun,
    difference,
    is_elementwise,
    replicate,
    trying,
)
from zeroimpl.optim.optimizers.fused import FusedAdam
from zeroimpl.optim.piece_calls import Method, class_step, is_plain
from zeroimpl.optim.state import SCALARS
from zeroimpl.optim.updaters import Updater

_NAMES = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_KNOWN = {FusedAdam, *(getattr(torch.optim, name) for name in _NAMES.split())}
_SAMPLE = torch.Size([2])

_MATRIX, _VECTOR = (128, 130), (70,)
"""The matrix is above the usual thresholds for factored and for quantized state."""
_LONGEST_SIDE = 1024
"""For higher thresholds, the largest real parameter is tried too, cut to this side's square."""
_SCALES = (1, 1e-3, 30, 1, 1e-2, 3, 1)
"""Of the gradients in successive steps: RAdam and Lookahead change their ways at the sixth."""
_LATE_STEPS = (504_000, 10**6, 2**20)
"""They are after the usual warm-ups, and each usual period divides one of them."""


class _Differs(Exception):
    pass


def elementwise_updater(optimizer: Optimizer, device: torch.device) -> Updater:
    """Return the updater that runs the optimizer's own step, or refuse the optimizer."""
    updater = Updater(optimizer)
    if type(optimizer) in _KNOWN:
        return updater
    if (name := _table_of_parameters(optimizer)) is not None:
        cause_text = f"it tells parameters apart by identity, in {name!r}, and not by their groups"
        raise _refusal(optimizer, cause_text)
    generator = torch.Generator().manual_seed(0)
    try:
        with torch.no_grad(), trying(device):
            # A tiny matrix comes first: Shampoo would square the length of a large flat piece.
            for matrix, scales in (((6, 8), _SCALES[:2]), (_MATRIX, _SCALES)):
                samples = list(_small_samples(optimizer, matrix, generator, device))
                (trial := _Trial(optimizer, samples, generator)).train(scales)
            trial.evaluate()
            trial.resume()
            all(map(trial.skip_ahead, _LATE_STEPS))
            for sample in _large_samples(optimizer, generator, device):
                _Trial(optimizer, [sample], generator).train(_SCALES[:2])
    except _Differs as cause:
        raise _refusal(optimizer, str(cause)) from None
    except Exception as error:
        cause_text = f"a trial step without a closure raised {type(error).__name__}: {error}"
        raise _refusal(optimizer, cause_text.rstrip(". ")) from error
    updater.shares_changes = bool(trial.cut.changed)
    updater.state.scalar_keys = trial.scalar_keys()
    return updater


def count_state_tensors(updater: Updater, device: torch.device) -> int:
    """Say how many elements of state the optimizer will keep for each weight."""
    optimizer, keys = updater.optimizer, set()
    for group in optimizer.param_groups:
        known = [(p.shape, optimizer.state[p]) for p in group["params"] if optimizer.state.get(p)]
        for shape, state in known or [(_SAMPLE, sample_state(updater, group, device))]:
            keys |= {k for k, v in state.items() if torch.is_tensor(v) and v.shape == shape}
    return len(keys - updater.state.scalar_keys)


@torch.no_grad()
def sample_state(updater: Updater, group: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the state that a parameter of a group has after a step, for its keys and types."""
    optimizer, ones = updater.optimizer, torch.ones(_SAMPLE, device=device)
    if (known := updater.sample_state(group, ones)) is not None:
        return known
    groups = enumerate(optimizer.param_groups)
    number = next(n for n, own in groups if own["params"] is group["params"])
    run = WholeRun(optimizer, [TrialSample(number, ones)])
    _take_options(run.optimizer.param_groups[number], group)
    try:
        with trying(device):
            _get_ready(run.optimizer)
            run.call(class_step, [ones])
    except KeyError:  # it makes its state when it is built, as Adagrad may
        return next((optimizer.state[p] for p in group["params"] if optimizer.state.get(p)), {})
    return run.optimizer.state[run.params[0]]


class _Trial:
    """Its methods raise `_Differs`."""

    def __init__(
        self, optimizer: Optimizer, samples: list[TrialSample], generator: torch.Generator
    ) -> None:
        self._optimizer, self._samples, self._generator = optimizer, samples, generator
        self._steps = 0
        self.whole, self.cut = WholeRun(optimizer, samples), PiecesRun(optimizer, samples)
        _get_ready(self.whole.optimizer)
        _get_ready(self.cut.optimizer)
        # Steady gradients make Prodigy's rate grow, and those across the weights set off AdamP.
        self._trends = [_across(self._noise(s.weights), s.weights) for s in samples]

    def train(self, scales: Sequence[float]) -> None:
        for step, scale in enumerate(scales):
            grads = [scale * (t + self._noise(t) if step else t) for t in self._trends]
            self._both(class_step, grads)
            self._steps += 1

    def evaluate(self) -> None:
        starts = (sample.weights for sample in self._samples)
        if all(map(torch.equal, self.whole.params, starts)):
            raise _Differs("its step leaves the parameters in its groups where they are")
        for mode in ("eval", "train") if _has_modes(self._optimizer) else ():
            self._both(methodcaller(mode))

    def resume(self) -> None:
        """Go on with only what a checkpoint holds: the state, and the options of the groups."""
        saved, self.cut.optimizer = self.cut.optimizer, replicate(self._optimizer, {})
        _get_ready(self.cut.optimizer)
        for group, options in zip(self.cut.optimizer.param_groups, saved.param_groups, strict=True):
            _take_options(group, options)
        names = [name for number, name in sorted(self.cut.changed, key=str) if number is None]
        lost = _Differs(
            f"it keeps some of its state in attributes{f' {names}' if names else ''}, which a "
            "checkpoint cannot hold; their place is in its state or its param_groups"
        )
        if names and self.whole.optimizer.state_dict().keys() - {"state", "param_groups"}:
            raise lost
        try:
            self.train(_SCALES[1:])
        except _Differs as cause:
            raise (lost if names else cause) from None

    def skip_ahead(self, step: int) -> bool:
        """Move all counts on, in case whole tensors matter only later. Say whether it can go on."""
        whole, cut = self.whole.optimizer, self.cut.optimizer
        states = [*whole.state.values(), *(p.state for pieces in self.cut.pieces for p in pieces)]
        counted = {key for _, key in self.cut.changed}
        places = [(state, list(state)) for state in states]
        places += [(group, list(counted)) for group in (*whole.param_groups, *cut.param_groups)]
        for place, keys in places:
            for key in keys:
                value: Any = place.get(key)
                is_number = value.numel() == 1 if torch.is_tensor(value) else is_plain(value)
                if is_number and value == self._steps:
                    place[key] = value + (step - 1 - self._steps)
        self._steps = step + 1
        for _ in range(2):
            grads = [self._noise(trend) for trend in self._trends]
            try:
                self.whole.call(class_step, grads)
            except Exception:
                return False  # it was not made for so long a run
            if not all(param.isfinite().all() for param in self.whole.params):
                return False
            self._follow(class_step, grads)
        return True

    def scalar_keys(self) -> set[str]:
        """Return the keys of state whose tensors only by chance have a piece's shape."""
        found = {
            key: is_elementwise(value, param)
            for param in self.whole.params
            for key, value in self.whole.optimizer.state[param].items()
        }
        return {key for key in (*SCALARS, *found) if not found.get(key)}

    def _both(self, method: Method, grads: list[Tensor] | None = None) -> None:
        self.whole.call(method, grads)
        self._follow(method, grads)

    def _follow(self, method: Method, grads: list[Tensor] | None) -> None:
        self.cut.call(method, grads)
        if (cause := difference(self.whole, self.cut, self._samples)) is not None:
            raise _Differs(cause)

    def _noise(self, like: Tensor) -> Tensor:
        return _uneven(like.shape, self._generator, like.device)


def _refusal(optimizer: Optimizer, cause: str) -> ValueError:
    return ValueError(
        f"{type(optimizer).__name__} is not element-wise: {cause}. On the flat pieces that ranks "
        "own, it would not do what it does on whole tensors. Use an optimizer that updates each "
        "element from that element's gradient and state alone, such as AdamW or SGD, or zeroimpl's "
        "own Lamb or Muon, or rewrite it as a zeroimpl.extend.PieceOptimizer."
    )


def _table_of_parameters(optimizer: Optimizer) -> str | None:
    """Name an attribute or option that singles parameters out. No trial's tensor would be in it."""
    ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for place in (vars(optimizer), *optimizer.param_groups):
        for name, value in place.items():
            if name in ("state", "params") or not isinstance(value, Collection):
                continue
            if torch.is_tensor(value) or isinstance(value, np.ndarray):
                continue
            held = ids.intersection(item if type(item) is int else id(item) for item in value)
            if held and (held != ids or isinstance(value, Mapping)):
                return name
    return None


def _has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def _get_ready(replica: Any) -> None:
    for group in replica.param_groups:
        if (lr := group.get("lr")) is not None:  # a warm-up may have set it to zero
            group["lr"] = torch.full_like(lr, 0.1) if torch.is_tensor(lr) else 0.1
    if _has_modes(replica):  # a schedule-free optimizer does not step before this
        replica.train()


def _take_options(group: dict[str, Any], source: dict[str, Any]) -> None:
    for key, value in source.items():
        if key != "params" and (is_plain(value) or torch.is_tensor(value)):
            group[key] = deepcopy(value)


def _distinct_groups(optimizer: Optimizer) -> dict[int, list[Tensor]]:
    """Merge the groups that differ only in the size of numbers, as with layer-wise rates."""
    numbers: dict[str, int] = {}
    members: dict[int, list[Tensor]] = {}
    for number, group in enumerate(optimizer.param_groups):
        kind = [
            (key, value if isinstance(value, str) and key in optimizer.defaults else bool(value))
            for key, value in group.items()
            if key != "lr" and is_plain(value)
        ]
        members.setdefault(numbers.setdefault(repr(kind), number), []).extend(group["params"])
    return members


def _small_samples(
    optimizer: Optimizer, matrix: tuple[int, int], generator: torch.Generator, device: torch.device
) -> Iterator[TrialSample]:
    """Yield a matrix, a vector, and whatever else sets the real parameters of a group apart."""
    for number, params in _distinct_groups(optimizer).items():
        kinds: dict[tuple, dict[str, Any]] = {(2, ()): {}, (1, ()): {}}
        for param in params:
            marks = {k: v for k, v in vars(param).items() if k[0] != "_" and is_plain(v)}
            values = ((k, isinstance(v, str) or (bool(v), v == 1)) for k, v in marks.items())
            kinds.setdefault((max(param.dim(), 1), tuple(values)), marks)
        for (dims, _), marks in kinds.items():
            shape = {1: _VECTOR, 2: matrix}.get(dims, (8, 7, *[3] * (dims - 2)))
            yield TrialSample(number, _uneven(shape, generator, device) / 8, attributes=marks)


def _large_samples(
    optimizer: Optimizer, generator: torch.Generator, device: torch.device
) -> Iterator[TrialSample]:
    for number, params in _distinct_groups(optimizer).items():
        shapes = ([min(side, _LONGEST_SIDE) for side in param.shape] for param in params)
        shape = max(shapes, key=math.prod, default=[])
        while math.prod(shape) > _LONGEST_SIDE**2:
            shape[shape.index(max(shape))] //= 2
        if math.prod(shape) > math.prod(_MATRIX):
            yield TrialSample(number, _uneven(shape, generator, device) / 8)


def _uneven(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    """Draw numbers that grow along the tensor, so that no piece has the whole's statistics."""
    numel = math.prod(shape)
    drawn = torch.randn(numel, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.mul_(torch.linspace(0.2, 2, numel, device="cpu")).view(*shape).to(device)


def _across(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor - other * ((tensor * other).sum() / other.square().sum())

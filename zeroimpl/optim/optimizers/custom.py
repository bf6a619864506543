"""A researcher's optimizer that needs sums over whole parameters, such as their norms.

No rank has a whole parameter. So, as for LAMB, the step walks over the tiles twice:

    measure each piece  ->  add up each parameter's measures, over all ranks  ->  update each piece
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroimpl.config import Config
from zeroimpl.optim.tiles import Tensors, Tile
from zeroimpl.optim.updaters import CountingUpdater, Work, steps_like


@dataclass(frozen=True)
class Piece:
    """A flat run of one parameter's elements, which may be all of them."""

    weights: Tensor
    """At the optimizer's precision."""
    grad: Tensor
    """Unscaled and clipped. It is a copy."""
    state: dict[str, Tensor]
    """For each of `state_names`, a tensor like `weights`, which starts as zeros."""
    group: dict[str, Any]
    step: int
    """The parameter's count of steps, from 1."""
    shape: torch.Size
    """That of the whole parameter."""


class PieceOptimizer(Optimizer):
    """Subclass it with `measure` and `update`. Without an engine, a parameter is a single piece."""

    state_names: tuple[str, ...] = ()

    def measure(self, piece: Piece) -> Sequence[Tensor]:
        """Return a fixed number of sums over the piece. It may edit the state, in place."""
        return ()

    def update(self, piece: Piece, totals: Sequence[float]) -> None:
        """Edit the weights and the state in place. `totals` are the sums over the parameter."""
        raise NotImplementedError(f"{type(self).__name__} needs a method update(piece, totals).")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._step_whole(group, param, param.grad)
        return loss

    @torch.no_grad()
    def _step_whole(self, group: dict[str, Any], param: Tensor, grad: Tensor) -> None:
        if not (state := self.state[param]):
            state.update(step=0, **{name: torch.zeros_like(param) for name in self.state_names})
        state["step"] = int(state["step"]) + 1
        kept = [param, *(state[name] for name in self.state_names)]
        weights, *states = flat = [tensor.flatten().clone() for tensor in kept]
        named = dict(zip(self.state_names, states, strict=True))
        grad = grad.to_dense().flatten()
        _step_pieces(self, [(weights, grad, named)], group, state["step"], param.shape)
        for tensor, value in zip(kept, flat, strict=True):
            tensor.copy_(value.view(tensor.shape))


def _step_pieces(
    optimizer: PieceOptimizer, runs: Sequence[tuple[Tensor, Tensor, dict[str, Tensor]]], *rest: Any
) -> list[float]:
    """Step a parameter of which all pieces are here, and return its totals."""

    def pieces() -> Iterator[Piece]:
        return (Piece(weights, grad.clone(), dict(state), *rest) for weights, grad, state in runs)

    measures = [optimizer.measure(piece) for piece in pieces()]
    totals = [sum(map(float, terms)) for terms in zip(*measures, strict=True)]
    for piece in pieces():
        optimizer.update(piece, totals)
    return totals


class PieceUpdater(CountingUpdater):
    optimizer: PieceOptimizer

    def __init__(self, optimizer: PieceOptimizer) -> None:
        super().__init__(optimizer, optimizer.state_names)
        self._width = _try_out(optimizer)
        self._totals: dict[nn.Parameter, list[float]] = {}

    def begin(self, work: Work) -> None:
        params = [g.unit.params[index] for g, groups in work.groups.items() for index in groups]
        rows, shape = {param: row for row, param in enumerate(params)}, (len(params), self._width)
        comm, device = work.runtime.resources.comm, work.runtime.resources.device.where
        sums = {device: torch.zeros(shape, dtype=torch.float64, device=device)}

        def measure(tile: Tile, tensors: Tensors) -> None:
            if (side := tensors.master.device) not in sums:
                sums[side] = torch.zeros(shape, dtype=torch.float64, device=side)
            for param, piece in self._pieces(tile, tensors, work.grad_scale):
                for total, term in zip(
                    sums[side][rows[param]], self.optimizer.measure(piece), strict=True
                ):
                    total += term

        if type(self.optimizer).measure is not PieceOptimizer.measure:
            work.walk(lambda unit: self.state.shards.get(unit, {}), measure)
            work.require_intact_stores()
        totals = torch.stack([part.to(device) for part in sums.values()]).sum(0)
        if comm.shard.size > 1 and totals.numel():
            # All replicas join one sum, so that they get the same bits.
            comm.for_optimizer(comm.everyone).all_reduce(totals.view(-1))
            totals /= comm.replicate.size
        self._totals = dict(zip(params, totals.tolist(), strict=True))

    def update(self, tile: Tile, tensors: Tensors, grad_scale: float) -> None:
        for param, piece in self._pieces(tile, tensors, grad_scale):
            self.optimizer.update(piece, self._totals[param])
        if tensors.weights is not None:
            tensors.weights.copy_(tensors.master)

    def _pieces(
        self, tile: Tile, tensors: Tensors, grad_scale: float
    ) -> Iterator[tuple[nn.Parameter, Piece]]:
        for position, group, span, _ in tile.parts:
            param, master = tile.unit.params[position], tensors.master[span]
            if len(master):
                grad = tensors.grad[span].to(master.dtype, copy=True).mul_(grad_scale)
                state = {name: tensors.state[name][span] for name in self.keys}
                settings, step = (
                    self.optimizer.param_groups[group],
                    self.optimizer.state[param]["step"],
                )
                yield param, Piece(master, grad, state, settings, step, param.shape)


def _try_out(optimizer: PieceOptimizer) -> int:
    """Refuse an optimizer whose result depends on the cuts. Return the number of its measures."""
    name, widths = type(optimizer).__name__, set()
    kinds = ((g, dims) for g in optimizer.param_groups for dims in {p.dim() for p in g["params"]})
    for group, dims in kinds:
        shape = torch.Size([48] if dims < 2 else [6, *[1] * (dims - 2), 8])
        settings = group | ({"lr": 0.1} if "lr" in group else {})  # a warm-up starts at zero
        wholes, cuts = (_trial(optimizer, settings, shape, sizes) for sizes in ([48], [5, 43]))
        widths |= {len(totals) for totals in (*wholes[1:], *cuts[1:])}
        if len(widths) > 1:
            raise ValueError(f"{name}.measure must always return the same number of sums.")
        if not all(torch.allclose(*pair, 1e-3, 1e-5) for pair in zip(wholes, cuts, strict=True)):
            raise ValueError(
                f"{name} gives another result on pieces than on a whole tensor. Let measure return "
                "sums, such as a norm's square, and let update look at no other element."
            )
    return max(widths, default=0)


@torch.no_grad()
def _trial(
    optimizer: PieceOptimizer, group: dict[str, Any], shape: torch.Size, sizes: list[int]
) -> list[Tensor]:
    """Return how far a small tensor moves in two steps, and the totals of each."""
    start, *grads = torch.randn(3, 48, generator=torch.Generator().manual_seed(0))
    weights, names, totals = start.clone(), optimizer.state_names, []
    states = [{name: torch.zeros(size) for name in names} for size in sizes]
    for step, grad in enumerate(grads, 1):
        runs = list(zip(weights.split(sizes), grad.split(sizes), states, strict=True))
        totals.append(torch.tensor(_step_pieces(optimizer, runs, group, step, shape)))
    return [weights - start, *totals]


OFFERED: dict[str, type[Optimizer]] = {}


def updater_for(optimizer: Optimizer, config: Config) -> PieceUpdater | None:
    if isinstance(optimizer, PieceOptimizer) and steps_like(optimizer, PieceOptimizer):
        return PieceUpdater(optimizer)
    return None

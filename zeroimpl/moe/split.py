"""Running the experts of an `MoE` on the ranks that hold them: see Note [Split parameters].

Each expert is a module of its own, so each of its parameters lies whole on one rank of a group.
With four experts on two ranks, rank 0 calls experts 0 and 1 on the tokens of both ranks, and never
calls 2 or 3.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from zeroimpl.distributed.mesh import EXPERT, Mesh
from zeroimpl.moe import groups
from zeroimpl.parallel.collectives import ModelCollective
from zeroimpl.parallel.experts.exchange import TokenExchange, usable_sizes
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.adapters import adapter_of
from zeroimpl.sharding.parameters.info import param_info
from zeroimpl.sharding.plan import join_path
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.placement import Placement
from zeroimpl.sharding.split.unit import local_tensors, runs_split
from zeroimpl.torch_private import uncompiled

if TYPE_CHECKING:
    from zeroimpl.moe.layer import MOELayer

Run = Callable[[Iterable[nn.Module], Sequence[Tensor]], list[Tensor]]
"""Calls each expert on its rows."""

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


class SplitExperts:
    """The `SplitLayer` of an `MOELayer`. From `apply` until `remove`, its `Experts` call `forward`.

    With an `ep_size` of 1 it splits nothing, and only makes the layer's groups known.
    """

    def __init__(self, layer: "MOELayer", path: str, mesh: Mesh) -> None:
        self._module, self._ways = layer.experts, layer.ep_size
        self._group_name, self._path = layer.ep_group_name, join_path(path, "experts")
        experts = self._experts = layer.experts.deepspeed_experts
        if self._ways not in (usable := usable_sizes(mesh, [len(experts)])):
            raise ValueError(
                f"{path or 'The model'} has an ep_size of {self._ways}, which does not suit "
                f"{len(experts)} experts on the mesh ({mesh}). Use one of {usable}."
            )
        linears = (one for one in layer.gate.modules() if isinstance(one, nn.Linear))
        self.token_width = next((linear.in_features for linear in linears), 0)
        self._per_rank = len(experts) // self._ways
        self.placements: dict[nn.Parameter, Placement] = {}
        for number, expert in enumerate(experts if self._ways > 1 else ()):
            for name, param in expert.named_parameters(f"{self._path}.deepspeed_experts.{number}"):
                if adapter_of(param) is not None or param in self.placements:
                    what = "another expert's too" if param in self.placements else "quantized"
                    raise ValueError(
                        f"{name} is {what}, so it cannot be split. Give its layer an ep_size of 1, "
                        "with which stage 3 still shards it."
                    )
                if param.numel():
                    where = tuple(param.shape), number // self._per_rank, self._path
                    self.placements[param] = Placement.whole_on(EXPERT, self._ways, *where)

    def apply(self, runtime: Runtime) -> None:
        groups.register(self._group_name, self._ways, runtime)
        if not self.placements:
            return
        path, ways, self._runtime = self._path, self._ways, runtime
        self._exchange = TokenExchange(runtime, path, len(self._experts), ways, self._run_empty)
        self._call = ModelCollective(runtime, EXPERT, ways, f"calling {path}", 5, self._run_empty)
        self._buffers: ModelCollective | None = None
        if any(True for _ in self._experts.buffers()):
            self._buffers = ModelCollective(runtime, EXPERT, ways, f"sharing buffers of {path}", 1)
        # A reentrant checkpoint within an expert runs again with the whole parameters.
        self._exchange.weightless.used_for_peers.update(self.placements)
        self._module.split = runtime.other_hooks[self._module, "split"] = self

    def remove(self) -> None:
        if self._module.split is self:
            self._module.split = None

    @uncompiled
    def is_in_effect(self) -> bool:
        """While the script holds the whole parameters, the layer runs unsplit."""
        of_each_unit = {(info := param_info(p)) and info.unit: p for p in self.placements}
        return all(map(runs_split, of_each_unit.values()))

    @uncompiled
    def forward(self, rows: Tensor, counts: Tensor, run: Run) -> Tensor:
        """Return the result for each of `rows`, of which `counts[e]` are for expert e."""
        exchange = self._exchange
        with ExitStack() as stack:
            if self._runtime.passes.kind is PassKind.INFERENCE:
                rows = stack.enter_context(self._as_the_caller(rows))
            rows, routes = exchange.dispatch(rows, counts, self.placements)
            # They come sorted by rank and then by expert, and an expert wants all of its own.
            experts = torch.arange(self._per_rank, device="cpu").repeat(self._ways)
            order = experts.repeat_interleave(routes.by_expert.flatten()).argsort(stable=True)
            there, back = torch.stack([order, order.argsort()]).to(rows.device)
            own = self._experts_of(self._call.group.rank)
            for expert in own:
                stack.enter_context(local_tensors(expert))
            inputs = rows.index_select(0, there).split(routes.by_expert.sum(0).tolist())
            stack.enter_context(exchange.weightless.tolerated())
            results = torch.cat(run(own, inputs)).index_select(0, back)
        if self._buffers is not None:
            self._share_buffers(self._buffers)
        return exchange.combine(results, routes)

    def _experts_of(self, rank: int) -> list[nn.Module]:
        return [self._experts[rank * self._per_rank + n] for n in range(self._per_rank)]

    # Running the experts for a peer's forward without gradients: see Note [Model collectives]

    def _run_empty(self) -> None:
        nothing = self._runtime.resources.device.empty(0, torch.float32).view(0, 0)
        self._module(nothing, torch.zeros(len(self._experts), dtype=torch.int64, device="cpu"))

    @contextmanager
    def _as_the_caller(self, rows: Tensor) -> Iterator[Tensor]:
        """Give a rank that only helps a peer the caller's mode, autocast and kind of rows."""
        device, is_helping = rows.device.type, self._runtime.passes.is_helping
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        dtypes = _DTYPES.index(rows.dtype), _DTYPES.index(autocast) if autocast else -1
        own = [not is_helping, self._module.training, rows.shape[1], *dtypes]
        table = self._call.enter(torch.tensor(own, device="cpu")).tolist()
        if not is_helping:
            yield rows
            return
        _, training, width, dtype, lower = next(row for row in table if row[0])
        modules = list(self._module.modules()) if training != self._module.training else []
        modes = [module.training for module in modules]
        try:
            for module in modules:
                module.training = bool(training)
            with torch.autocast(device, _DTYPES[lower] if lower >= 0 else None, lower >= 0):
                yield rows.new_empty(0, width, dtype=_DTYPES[dtype])
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode

    # Buffers

    @torch.no_grad()
    def _share_buffers(self, collective: ModelCollective) -> None:
        """Copy each expert's buffers from the rank that has just run it to the rest of the group.

        So every rank has the unsplit model's buffers, and a checkpoint may take those of any.
        """
        group, device = collective.group, self._runtime.resources.device
        held = [
            [buffer for expert in self._experts_of(rank) for buffer in expert.buffers()]
            for rank in range(group.size)
        ]
        sizes = [sum(buffer.nbytes for buffer in buffers) for buffers in held]
        own = sizes[group.rank]
        message = torch.tensor([own if len(set(sizes)) == 1 else -1], device="cpu")
        if set(collective.enter(message).flatten().tolist()) != {own}:
            raise RuntimeError(
                f"The buffers of {self._path} differ in size from expert to expert, or have been "
                "resized in a forward. Give all experts buffers of the same, fixed shapes."
            )
        parts = [buffer.contiguous().view(-1).view(torch.uint8) for buffer in held[group.rank]]
        outgoing = torch.cat([device.empty(0, torch.uint8), *parts] * group.size)
        incoming = torch.empty_like(outgoing)
        group.all_to_all(collective.name, incoming, outgoing, sizes, sizes).wait()
        for rank, received in enumerate(incoming.split(sizes)):
            if rank != group.rank and own:
                parts = list(received.split([buffer.nbytes for buffer in held[rank]]))
                for buffer, part in zip(held[rank], parts, strict=True):
                    aligned = part.clone().view(buffer.dtype)
                    buffer.data.copy_(aligned.view(buffer.shape))

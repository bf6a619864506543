"""Taking tokens to the ranks that hold their experts, and the results back.

With four experts on two ranks, where 2a is a token of rank 0 that has chosen expert 2:

              sorted by expert      dispatch          compute       combine
    rank 0    0a 1b 2a 3b     ->    0a 1b 0c     ->   experts 0, 1   ->   0a 1b 2a 3b
    rank 1    0c 2c           ->    2a 3b 2c     ->   experts 2, 3   ->   0c 2c

Both are all-to-alls of uneven sizes, and the backward of each is the other. The sizes travel in the
roll call of the dispatch.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroimpl.distributed.collectives import Transfer
from zeroimpl.distributed.mesh import EXPERT, Mesh
from zeroimpl.parallel.collectives import ModelCollective
from zeroimpl.parallel.experts.weightless import WeightlessRows, nan_marks
from zeroimpl.schedule.order import Op
from zeroimpl.schedule.schedule import PassKind
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.split.guard import guarded
from zeroimpl.torch_private import uncompiled, without_overrides

_DTYPES = sorted({one for one in vars(torch).values() if isinstance(one, torch.dtype)}, key=str)
_HEADER = 4
"""Before the counts, a rank tells each peer its rows' dtype, their number, their `requires_grad`,
and which of the layer's weights it trains.
"""


class Routes(NamedTuple):
    """Where the rows of one dispatch went, and came from."""

    sent: list[int]
    """How many rows this rank has sent to each rank."""
    received: list[int]
    by_expert: Tensor
    """For each rank and each local expert, how many rows have come. It is in host memory."""
    offers: Tensor
    """If experts may be lent, each rank's `offer` and all its counts: see Note [Loans]."""
    call: int
    """How many dispatches the layer has had. It is the same on all ranks of the group."""


class TokenExchange:
    """The collectives of one layer, whose `experts` are split `ways` ways. All ranks make it."""

    def __init__(
        self,
        runtime: Runtime,
        path: str,
        experts: int,
        ways: int,
        run_empty: Callable[[], object],
        lends: bool = False,
    ) -> None:
        def collective(name: str, *rest: Any) -> ModelCollective:
            return ModelCollective(runtime, EXPERT, ways, name.format(path or "the model"), *rest)

        self.local_experts = experts // ways
        group = runtime.resources.comm.topology.split(EXPERT, ways).group
        self.rank = group.rank
        self.lends = lends and runtime.resources.device.is_host and not group.remote_count
        width = _HEADER + self.local_experts + (1 + experts) * self.lends
        self._dispatch = collective("sending tokens to {}", width, run_empty)
        self._combine = collective("returning tokens from {}")
        self._combine_backward = collective("sending gradients to {}", 1)
        self.weightless = WeightlessRows(self._combine_backward, runtime)
        self._dispatch_backward = collective("returning gradients from {}")
        self.first_expert = self.rank * self.local_experts
        self._path, self._runtime = path, runtime
        self._under_way: list[Transfer] = []
        self._calls = count()
        runtime.expert_load.add_layer(path, experts, self.first_expert, self._dispatch.groups)

    def dispatch(
        self, rows: Tensor, counts: Tensor, weights: Iterable[Tensor]
    ) -> tuple[Tensor, Routes]:
        """Send `rows`, which are sorted by expert, and of which `counts[e]` are for expert e.

        The rows that arrive are sorted by the rank that has sent them, and then by expert. All
        ranks raise unless the whole group has frozen the same of the layer's `weights`.
        """
        rows, routes = self.enter_dispatch(rows, counts, weights)
        return self.start_dispatch(rows, routes).finish(), routes

    def combine(self, rows: Tensor, routes: Routes) -> Tensor:
        """Return a result for each row that has arrived. They come back in the order sent."""
        return self.start_combine(rows, routes).finish()

    def enter_dispatch(
        self, rows: Tensor, counts: Tensor, weights: Iterable[Tensor], offer: int = 0
    ) -> tuple[Tensor, Routes]:
        """Take the roll call. Return the rows as they are to be sent, by `start_dispatch` next."""
        counts = counts.cpu().view(-1, self.local_experts)
        trained = self._which_are_trained(weights)
        header = counts.new_tensor(
            [_DTYPES.index(rows.dtype), len(rows), rows.requires_grad, trained]
        )
        offered = counts.new_tensor([offer, *counts.flatten().tolist()] if self.lends else [])
        columns = [part.expand(len(counts), -1) for part in (header, counts, offered)]
        answers = self._dispatch.enter(torch.cat(columns, 1))
        headers, by_expert, offers = answers.split([part.shape[1] for part in columns], 1)
        rows = self._like_peers(rows, headers)
        self._count_load(by_expert)
        sizes = counts.sum(1).tolist(), by_expert.sum(1).tolist()
        return rows, Routes(*sizes, by_expert, offers, next(self._calls))

    def start_dispatch(self, rows: Tensor, routes: Routes) -> "Trip":
        pair = self._dispatch, self._dispatch_backward
        return Trip(*pair, routes.received, routes.sent, self._under_way, routes.call).start(rows)

    def start_combine(self, rows: Tensor, routes: Routes) -> "Trip":
        rows = guarded(rows, self._runtime, self._path)
        self._combine.enter()
        pair = self._combine, self._combine_backward
        sizes = routes.sent, routes.received
        return Trip(*pair, *sizes, self._under_way, routes.call, self.weightless).start(rows)

    def settle(self) -> None:
        """Wait for any trip that an exception has left unfinished, since it uses its buffers."""
        _wait_for_all(self._under_way)

    def _which_are_trained(self, weights: Iterable[Tensor]) -> int:
        """Return a hash of that. In a forward without gradients, the ranks need not agree."""
        if self._runtime.passes.kind is PassKind.INFERENCE:
            return 0
        with without_overrides():
            return hash(tuple(weight.requires_grad for weight in weights))

    def _like_peers(self, rows: Tensor, headers: Tensor) -> Tensor:
        """Give rows the group's dtype, and a backward if a peer's rows have one."""
        codes, lengths, have_grad, trained = headers.T.tolist()
        if len(set(trained)) > 1:
            self._dispatch.refuse(Op.MODEL_UNEVENLY_FROZEN)
        sending = [code for code, length in zip(codes, lengths, strict=True) if length]
        dtypes = [_DTYPES[code] for code in sending or codes[:1]]
        if len(set(dtypes)) > 1:
            raise RuntimeError(
                f"The ranks that are {self._dispatch.name} have them in different dtypes: "
                f"{dtypes}. Run the model under the same autocast on all ranks."
            )
        rows = rows.to(dtypes[0])
        return rows.detach().requires_grad_() if any(have_grad) and not rows.requires_grad else rows

    def _count_load(self, by_expert: Tensor) -> None:
        """Count the tokens that arrive, unless this is a checkpoint's recompute."""
        if (kind := self._runtime.passes.kind) is not PassKind.BACKWARD:
            tokens = by_expert.sum(0).tolist()
            self._runtime.expert_load.count(self._path, tokens, training=kind is PassKind.FORWARD)


class Trip:
    """One all-to-all, between whose start and `finish` the caller may compute something else.

    To autograd it is two nodes. The backward of the second starts the reverse trip, and that of the
    first finishes it. So the backward of whatever has run in between runs in between too.

    Args:
        entered: the collective, which the group has entered.
        under_way: the layer's transfers that have not been waited for.
        call: the number of the forward that it belongs to.
        weightless: the layer's, if the rows that arrive are this rank's own tokens.
    """

    def __init__(
        self,
        entered: ModelCollective,
        reverse: ModelCollective,
        rows_in: Sequence[int],
        rows_out: Sequence[int],
        under_way: list[Transfer],
        call: int,
        weightless: WeightlessRows | None = None,
    ) -> None:
        self._call, self._weightless = call, weightless
        self._entered, self._reverse, self._under_way = entered, reverse, under_way
        self._rows_in, self._rows_out = rows_in, rows_out

    def start(self, rows: Tensor) -> "Trip":
        self._link = _Start.apply(rows, self)
        return self

    def finish(self) -> Tensor:
        link = self._link
        del self._link  # or it and its node would keep each other alive
        return _Finish.apply(link, self)

    # For the two nodes

    def launch(self, rows: Tensor) -> None:
        group, name = self._entered.group, self._entered.name
        with group.unbroken(name):  # this is where an unbalanced router runs out of memory
            self._incoming = rows.new_empty(sum(self._rows_in), *rows.shape[1:])
            tensors = self._incoming, rows.contiguous()
            transfer = group.all_to_all(name, *tensors, self._rows_in, self._rows_out)
        self._under_way.append(Transfer([transfer.wait], tensors))  # which keeps them alive

    def wait(self, has_backward: bool) -> Tensor:
        _wait_for_all(self._under_way)
        incoming = self._incoming
        del self._incoming
        if has_backward and self._weightless is not None:
            self._marks = nan_marks(incoming)
        return incoming

    def start_reverse(self, grad: Tensor) -> Tensor:
        if self._weightless is None:
            self._reverse.enter(call=self._call)
        else:
            grad = self._weightless.enter_backward(self._call, grad, self._marks)
        sizes = self._rows_out, self._rows_in
        self.back = Trip(self._reverse, self._entered, *sizes, self._under_way, self._call)
        return _Start.apply(grad, self.back)


class _Start(torch.autograd.Function):
    """Launches a trip. It returns an empty tensor, which only links it to `_Finish`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: Trip) -> Tensor:
        ctx.trip = trip
        trip.launch(rows)
        return rows.new_empty(0)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor, None]:
        return _Finish.apply(link, ctx.trip.back), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, trip: Trip) -> Tensor:
        ctx.trip = trip
        return trip.wait(ctx.needs_input_grad[0])

    @staticmethod
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.start_reverse(grad), None


def _wait_for_all(transfers: list[Transfer]) -> None:
    while transfers:
        transfers[0].wait()
        del transfers[0]


def usable_sizes(mesh: Mesh, counts: Sequence[int]) -> list[int]:
    """Return the sizes of an expert group that suit these ranks and these numbers of experts."""
    sizes = (size for size in range(1, len(mesh.ranks) + 1) if mesh.can_lend(size))
    return [size for size in sizes if all(count % size == 0 for count in counts)]

"""The compressed all-reduce, in which each rank is a worker, and the server of 1/N of the elements.

A parameter is cut into N rows. One all-to-all and one all-gather carry all parameters of a step:

    worker   its values + its error --encode--> row r goes to rank r            all-to-all
    server   the mean of N rows + its error --encode--> goes to every rank      all-gather

What an encoding fails to say is its error, which is added to the next. So nothing is lost for good.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroimpl.optim.onebit import signs
from zeroimpl.runtime.gradient import Gradient
from zeroimpl.runtime.runtime import Runtime
from zeroimpl.sharding.home import Home
from zeroimpl.sharding.layout import Layout
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Content

WORKER_ERROR, SERVER_ERROR = "worker_error", "server_error"


def add_errors(gradient: Gradient) -> None:
    unit = gradient.unit
    for key, numel in {WORKER_ERROR: unit.shard.numel, SERVER_ERROR: _served(unit)[-1]}.items():
        error = unit.optimizer_store.allocate(Content.OPTIMIZER_STATE, numel, unit.master.dtype)
        gradient.carried[key] = error


def error_spans(layout: Layout, ranks: int) -> dict[str, list[slice]]:
    """Return where each parameter's errors lie in a unit's two buffers of them."""
    worker = [slice(at, at + n) for at, n in zip(layout.offsets, layout.numels, strict=True)]
    server = [slice(*ends) for ends in pairwise(_row_starts(layout, ranks))]
    return {WORKER_ERROR: worker, SERVER_ERROR: server}


class _Posted(NamedTuple):
    columns: slice
    """Its place in every rank's message."""
    live: Tensor
    """For the row that this rank serves."""


class Exchange:
    """One compressed all-reduce. All ranks `post` the same parameters in the same order."""

    def __init__(self, runtime: Runtime) -> None:
        mesh = runtime.resources.mesh
        self._gradients, self._peers = runtime.reducer.gradients, mesh.for_optimizer(mesh.replicate)
        self.posted: dict[Unit, dict[int, _Posted]] = {}
        self._codes: list[Tensor] = []
        self._width = 0

    def post(self, home: Home, values: Tensor, live: Tensor, error: Tensor) -> None:
        live, rows = self._rows(live), self._rows(error.add_(values))
        self._codes.append(code := signs.encode(rows, live))
        if rows.data_ptr() != error.data_ptr():
            error.copy_(rows.flatten()[: len(error)])
        columns = slice(self._width, self._width + code.shape[1])
        posted = _Posted(columns, live[self._peers.rank, None].clone())
        self.posted.setdefault(home.unit, {})[home.position], self._width = posted, columns.stop

    def run(self) -> None:
        self._messages = outgoing = torch.cat(self._codes, dim=1)
        incoming = torch.empty_like(outgoing)
        self._codes.clear()
        self._peers.all_to_all(incoming.view(-1), outgoing.view(-1))
        for unit in self.posted:
            self._serve(unit, incoming, answer=self._messages[self._peers.rank])
        self._peers.all_gather(self._messages.view(-1))

    def mean(self, home: Home, live: Tensor) -> Tensor:
        """Return what stands for the mean of the posted values. It is the same on all ranks."""
        columns = self.posted[home.unit][home.position].columns
        return signs.decode(self._messages[:, columns]).flatten()[: len(live)].mul_(live)

    def _serve(self, unit: Unit, incoming: Tensor, answer: Tensor) -> None:
        starts = _served(unit)
        window = self._gradients[unit].carried[SERVER_ERROR].open(on_host=False)
        errors = window.wait()
        for position, (columns, live) in self.posted[unit].items():
            row = errors[None, starts[position] : starts[position + 1]]
            row.add_(signs.decode(incoming[:, columns]).mean(dim=0))
            answer[columns] = signs.encode(row, live)[0]
        window.close(changed=True)

    def _rows(self, flat: Tensor) -> Tensor:
        ranks = self._peers.size
        padding = ranks * _row_length(len(flat), ranks) - len(flat)
        return (F.pad(flat, (0, padding)) if padding else flat).view(ranks, -1)


def _row_length(numel: int, ranks: int) -> int:
    return -(-numel // (8 * ranks)) * 8


def _served(unit: Unit) -> list[int]:
    return _row_starts(unit.layout, unit.resources.mesh.replicate.size)


def _row_starts(layout: Layout, ranks: int) -> list[int]:
    """Return where each parameter's row starts in the server's error, and where the last ends."""
    return [0, *accumulate(_row_length(numel, ranks) for numel in layout.numels)]

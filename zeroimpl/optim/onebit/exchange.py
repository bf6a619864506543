"""The compressed all-reduce, which sends the signs of the values and one scale for each row.

Each parameter is cut into N rows. Every rank is a worker, which contributes all rows, and rank r is
also the server that averages row r. Two collectives carry all parameters of a step:

    worker   its values + its error --encode--> row r goes to rank r            all-to-all
    server   the mean of N rows + its error --encode--> goes to every rank      all-gather

The error is the difference between the values and their encoding. It is added to the next step's
values (error feedback), so nothing is lost for good. An encoded row is

    | scale, 4 bytes | 8 signs | 8 signs | ... |

A sign cannot express zero. So both sides have the same mask `live`, and treat the other elements as
zero. The mask holds floats, on which a CPU is several times as fast as on booleans.
"""

from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroimpl.sharding.gradients.gradient import Gradient
from zeroimpl.sharding.layout import Layout
from zeroimpl.sharding.parameters.info import ParamInfo
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.sharding.unit import Unit
from zeroimpl.storage.shard import Content

# The sign codec

SCALE_BYTES = 4


def encode(rows: Tensor, live: Tensor) -> Tensor:
    """Encode each row as a row of bytes, and leave the encoding's error in `rows`.

    The scale is chosen to preserve the row's norm. A row's length must be a multiple of 8.
    """
    rows.mul_(live)
    count = live.sum(dim=1, keepdim=True).clamp_(min=1)
    scales = (torch.linalg.vector_norm(rows, dim=1, keepdim=True) / count.sqrt()).float()
    signs = torch.copysign(live, rows)
    rows.addcmul_(signs, scales, value=-1)
    bits = signs.clamp_(min=0).float().view(-1, 8) @ _place_values(rows.device)
    return torch.cat([scales.view(torch.uint8), bits.view(len(rows), -1).to(torch.uint8)], dim=1)


def decode(code: Tensor) -> Tensor:
    """Return the rows in fp32. The caller must still zero the elements that are not live."""
    scales = code[:, :SCALE_BYTES].flatten().clone().view(torch.float32).view(-1, 1)
    signs = _signs_of_bytes(code.device).index_select(0, code[:, SCALE_BYTES:].flatten().int())
    return signs.view(len(code), -1).mul_(scales)


@cache
def _place_values(device: torch.device) -> Tensor:
    return torch.tensor([2.0**place for place in range(8)], dtype=torch.float32, device=device)


@cache
def _signs_of_bytes(device: torch.device) -> Tensor:
    table = [[1 if byte >> place & 1 else -1 for place in range(8)] for byte in range(256)]
    return torch.tensor(table, dtype=torch.float32, device=device)


# The all-reduce

WORKER_ERROR, SERVER_ERROR = "worker_error", "server_error"


def add_errors(gradient: Gradient) -> None:
    """Allocate a unit's two error buffers, in `Gradient.carried`, which checkpoints save."""
    unit = gradient.unit
    for key, numel in {
        WORKER_ERROR: unit.shard.numel,
        SERVER_ERROR: _server_offsets(unit)[-1],
    }.items():
        error = unit.optimizer_store.allocate(Content.OPTIMIZER_STATE, numel, unit.master.dtype)
        gradient.carried[key] = error


def error_spans(layout: Layout, ranks: int) -> dict[str, list[slice]]:
    """Return where each parameter's errors lie in each of a unit's two error buffers."""
    worker = [slice(at, at + n) for at, n in zip(layout.offsets, layout.numels, strict=True)]
    server = [slice(*ends) for ends in pairwise(_row_starts(layout, ranks))]
    return {WORKER_ERROR: worker, SERVER_ERROR: server}


class _PostedParam(NamedTuple):
    columns: slice
    """Where the parameter's encoded row lies in each rank's message."""
    live: Tensor
    """The mask of the row that this rank serves."""


class CompressedAllReduce:
    """One step's all-reduce: `post` each parameter, `run` once, then read each `mean`.

    All ranks must post the same parameters in the same order.
    """

    def __init__(self, runtime: Runtime) -> None:
        comm = runtime.resources.comm
        self._gradients, self._peers = runtime.reducer.gradients, comm.for_optimizer(comm.replicate)
        self.posted: dict[Unit, dict[int, _PostedParam]] = {}
        self._codes: list[Tensor] = []
        self._width = 0

    def post(self, info: ParamInfo, values: Tensor, live: Tensor, error: Tensor) -> None:
        """Encode `values + error` for sending, and leave the new error in `error`."""
        live, rows = self._rows(live), self._rows(error.add_(values))
        self._codes.append(code := encode(rows, live))
        if rows.data_ptr() != error.data_ptr():
            error.copy_(rows.flatten()[: len(error)])
        columns = slice(self._width, self._width + code.shape[1])
        posted = _PostedParam(columns, live[self._peers.rank, None].clone())
        self.posted.setdefault(info.unit, {})[info.position], self._width = posted, columns.stop

    def run(self) -> None:
        self._messages = outgoing = torch.cat(self._codes, dim=1)
        incoming = torch.empty_like(outgoing)
        self._codes.clear()
        self._peers.all_to_all(incoming.view(-1), outgoing.view(-1))
        for unit in self.posted:
            self._serve(unit, incoming, answer=self._messages[self._peers.rank])
        self._peers.all_gather(self._messages.view(-1))

    def mean(self, info: ParamInfo, live: Tensor) -> Tensor:
        """Return the compressed mean of the posted values, which is the same on all ranks."""
        columns = self.posted[info.unit][info.position].columns
        return decode(self._messages[:, columns]).flatten()[: len(live)].mul_(live)

    def _serve(self, unit: Unit, incoming: Tensor, answer: Tensor) -> None:
        """Average the workers' rows of one unit, and encode the result into `answer`."""
        starts = _server_offsets(unit)
        window = self._gradients[unit].carried[SERVER_ERROR].open(on_host=False)
        errors = window.wait()
        for position, (columns, live) in self.posted[unit].items():
            row = errors[None, starts[position] : starts[position + 1]]
            row.add_(decode(incoming[:, columns]).mean(dim=0))
            answer[columns] = encode(row, live)[0]
        window.close(changed=True)

    def _rows(self, flat: Tensor) -> Tensor:
        ranks = self._peers.size
        padding = ranks * _row_length(len(flat), ranks) - len(flat)
        return (F.pad(flat, (0, padding)) if padding else flat).view(ranks, -1)


def _row_length(numel: int, ranks: int) -> int:
    return -(-numel // (8 * ranks)) * 8


def _server_offsets(unit: Unit) -> list[int]:
    return _row_starts(unit.layout, unit.resources.comm.replicate.size)


def _row_starts(layout: Layout, ranks: int) -> list[int]:
    """Return where each parameter's row starts in the server's error, and where the last ends."""
    return [0, *accumulate(_row_length(numel, ranks) for numel in layout.numels)]

"""Where a parameter's columns lie in this rank's flat piece of it.

Column c is `param[:, c]`, so a convolution's columns are its input channels. A vector is a single
column. In memory, a parameter is a series of rows that each have a run of elements of every column,
and a piece may begin and end in the middle of a row:

    row 0    | . . | . x | x x |        three columns, in runs of two; x is in the piece
    row 1    | x x | x x | x x |
    row 2    | x x | x . | . . |

Note [Stripes]
    The runs of a matrix are numbered in memory, modulo a `period` of three quarters of a row, and
    those with one number are a *stripe*. A turn updates a range of stripes, which lies diagonally:

        | 0 0 0 1 1 1 2 2 2 3 3 3 0 0 0 1 |        the turn of each element, for an interval of 4
        | 1 1 2 2 2 3 3 3 0 0 0 1 1 1 2 2 |

    So each step moves a part of every row and of every column. If a whole row or column takes four
    steps at once, so does one of the layer's outputs, and training is far less stable.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zeroimpl.sharding.unit import Unit


class Block(NamedTuple):
    """Equal runs of elements at equal distances in a shard."""

    start: int
    rows: int
    width: int
    stride: int

    @property
    def numel(self) -> int:
        return self.rows * self.width

    def of(self, shard: Tensor) -> Tensor:
        """Return the block as a 2-D view of a whole shard."""
        return shard[self.start :].as_strided((self.rows, self.width), (self.stride, 1))


class Columns:
    """The columns of one parameter. `total` and `period` are the same on all ranks."""

    def __init__(self, unit: Unit, position: int) -> None:
        parameter, self._piece = unit.plan.parameters[position], unit.pieces[position]
        self.total = max(1, parameter.shape[1]) if len(parameter.shape) > 1 else 1
        self._run = unit.strides[position][1] if self.total > 1 else 1
        self._row = self.total * self._run
        self.period = self.total - self.total // 4
        """The number of stripes: see Note [Stripes]."""

    def blocks(self, first: int, stop: int, limit: int) -> Iterator[Block]:
        """Cover the piece's part of a range of stripes, with blocks of about `limit` elements."""
        piece, row = self._piece.in_parameter, self.period * self._run
        shift = self._piece.in_shard.start - piece.start
        left, right = first * self._run, stop * self._run

        def runs(start: int, end: int) -> Iterator[Block]:
            start, end = max(start, piece.start), min(end, piece.stop)
            for at in range(start, end, limit):
                width = min(limit, end - at)
                yield Block(at + shift, 1, width, width)

        if right - left == row:
            yield from runs(piece.start, piece.stop)
        elif left < right and piece.start < piece.stop:
            top, bottom = piece.start // row, (piece.stop - 1) // row  # these may be incomplete
            for edge in {top, bottom}:
                yield from runs(edge * row + left, edge * row + right)
            height = max(1, limit // (right - left))
            for at in range(top + 1, bottom, height):
                yield Block(at * row + left + shift, min(height, bottom - at), right - left, row)

    def offsets(self, columns: Sequence[int]) -> Tensor:
        """Return, on the host and in order, the offsets in the shard of these sorted columns."""
        piece, row = self._piece.in_parameter, self._row
        with torch.device("cpu"):
            rows = torch.arange(piece.start // row, -(-piece.stop // row)) * row
            in_row = torch.tensor(columns)[:, None] * self._run + torch.arange(self._run)
            found = (rows[:, None] + in_row.flatten()).flatten()
            start, stop = torch.searchsorted(found, torch.tensor([piece.start, piece.stop]))
        return found[start:stop] + (self._piece.in_shard.start - piece.start)

    def scores(self, shard: Tensor, limit: int) -> Tensor:
        """Return this piece's term of each column's sum of absolute values, in float64."""
        piece, row = self._piece.in_parameter, self._row
        values, step = shard[self._piece.in_shard], max(1, limit // row) * row
        total = torch.zeros(self.total, dtype=torch.float64, device=shard.device)
        for at in range(-(piece.start % row), len(values), step):
            part, before = values[max(at, 0) : at + step].abs(), max(-at, 0)
            rows = F.pad(part, (before, -(before + len(part)) % row))
            total += rows.view(-1, self.total, self._run).sum((0, 2), dtype=torch.float64)
        return total

"""Noticing an edit of gathered weights that has moved no version counter.

NumPy, DLPack, a collective and a native kernel all write to a tensor without a trace, so only the
contents can tell. A rank takes a fingerprint of its own slice of the buffer when the parameters are
pointed at it, and another before the buffer is given up or the shard is used.

On the host the two are compared at once, and the edit is kept like any other. A GPU's fingerprints
are not known until long after the buffer has gone, and waiting for each would drain its queue. So
there they are compared on the device, and a difference is an error at the next step or save.
Inside `GatheredParameters`, where scripts mean to edit, the rank does wait, and the edit is kept.

A persistent unit loses no edit, since its own slice is its shard. It only has to be the same on all
ranks, so `edit_check` compares the `digests` of whole buffers.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch import Tensor

from zeroimpl.sharding.layout import ALIGNMENT

_BYTES_A_THREAD = 2**24
"""Hashing so many takes about a millisecond, which is worth starting a thread for."""
_BELOW_2_53 = 2**53 - 111
"""A prime, so that the remainder depends on the high bits too."""


class EditWatch:
    """One unit's fingerprint. The unit calls `start` and `finds_edit` with its own slice."""

    def __init__(self, is_host: bool) -> None:
        self._is_host = is_host
        self._before: Any = None
        self.missed: Tensor | None = None
        """On a GPU, whether an edit has been lost since `edit_check` last looked."""

    def start(self, mine: Tensor) -> None:
        self._before = self._fingerprint(mine)

    def stop(self) -> None:
        self._before = None

    def finds_edit(self, mine: Tensor, wait: bool) -> bool:
        """Return whether the slice is known to have changed. On a GPU, that takes `wait`."""
        if self._before is None:
            return False
        if self._is_host:
            return self._fingerprint(mine) != self._before
        before, self._before = self._before, self._fingerprint(mine)
        differs = (before != self._before).any()
        if wait:
            return bool(differs)
        self.missed = differs if self.missed is None else differs | self.missed
        return False

    def _fingerprint(self, mine: Tensor) -> Any:
        return _hash(mine) if self._is_host else _row_sums(mine)


def digests(buffers: Sequence[Tensor], is_host: bool) -> list[Any]:
    """Return for each buffer an integer that depends on all of it. A GPU's stay on the device."""
    if not is_host:
        return [_weighted_sum(_row_sums(flat)) for flat in buffers]
    threads = min(torch.get_num_threads(), sum(flat.nbytes for flat in buffers) // _BYTES_A_THREAD)
    if threads < 2:
        return list(map(_hash, buffers))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(_hash, buffers))


def joint_digest(buffers: Sequence[Tensor], is_host: bool) -> float | Tensor:
    """Return an integer that depends on all the buffers, and that float64 holds exactly."""
    each = digests(buffers, is_host)
    if is_host or not each:
        return float(hash(tuple(each)) % _BELOW_2_53)
    return _weighted_sum(torch.stack(each)).remainder(_BELOW_2_53).double()


def _weighted_sum(sums: Tensor) -> Tensor:
    return sums.mul_(torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()


def _hash(flat: Tensor) -> int:
    (state := xxhash.xxh3_64()).update(flat.view(torch.uint8).numpy().data)  # without the GIL
    return state.intdigest()


def _row_sums(flat: Tensor) -> Tensor:
    return flat.view(-1, ALIGNMENT).view(torch.int64).sum(1)

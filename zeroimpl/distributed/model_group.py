"""`ModelGroup`: the connections of the ranks across which a layer is split."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from zeroimpl.distributed.collectives import Collectives, Transfer
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.topology import RankGroup, Sent


class ModelGroup:
    """Launches, counts and traces the collectives of split layers. `CommContext` makes it.

    Nothing here checks that the peers are in the same call: see Note [Model collectives].

    Args:
        control: the group's own, or None if this rank only pretends to have peers.
        run: launches a collective, given its name, what it sends, the function and its arguments.
    """

    def __init__(
        self,
        group: RankGroup,
        collectives: Collectives,
        control: ControlGroup | None,
        run: Callable[..., Transfer],
    ) -> None:
        self.rank, self.size = group.rank, group.size
        self._group, self._collectives, self._control, self._run = group, collectives, control, run
        self.names: set[str] = set()
        """Of the collectives that run in this group. A trace lists them."""

    def roll_call(self, outgoing: Tensor) -> Tensor:
        """Send row r of a small table to rank r, and return the rows that the ranks have sent.

        The table is in host memory and travels as a vote does, whatever the back end. So the host
        never waits for the device, and Ctrl-C or the loss of a peer ends the wait.
        """
        if self._control is None:
            return outgoing.clone()
        table = outgoing.numpy()
        everyone = self._control.all_reduce([table.tobytes()], lambda parts: [*chain(*parts)])
        tables = np.frombuffer(b"".join(everyone), table.dtype).reshape(self.size, *table.shape)
        return torch.from_numpy(tables[:, self.rank].copy())

    @contextmanager
    def unbroken(self, name: str) -> Iterator[None]:
        """Run code for which peers wait outside any vote. An exception in it ends the job.

        Otherwise this rank would go on to a vote, and both would wait until the timeout.
        """
        try:
            yield
        except BaseException as error:
            if self._control is not None and self._control.whole.failure is None:
                why = f"{type(error).__name__} has stopped this rank from {name}"
                failure = RuntimeError(f"{why}, and its peers wait for that. Restart the job.")
                self._control.whole.fail(failure.with_traceback(error.__traceback__))
            raise

    def all_to_all(
        self,
        name: str,
        incoming: Tensor,
        outgoing: Tensor,
        rows_in: Sequence[int],
        rows_out: Sequence[int],
    ) -> Transfer:
        """Start to send `rows_out[r]` rows to each rank r, and to receive `rows_in[r]` from it."""
        row = torch.Size(outgoing.shape[1:]).numel()
        sizes_in, sizes_out = ([count * row for count in rows] for rows in (rows_in, rows_out))
        sent: Sent = self._group.uneven([size * outgoing.itemsize for size in sizes_out])
        tensors = incoming.view(-1), outgoing.view(-1)
        return self._run(name, sent, self._collectives.all_to_all, *tensors, sizes_in, sizes_out)

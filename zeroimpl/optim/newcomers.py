"""Taking gradients along when parameters that have become trainable move to new units."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from zeroimpl.runtime.access import assemble, shaped
from zeroimpl.runtime.runtime import Runtime
from zeroimpl.sharding.home import Home, home_of, own_home
from zeroimpl.sharding.raw import local_grad


@contextmanager
def moving_gradients(runtime: Runtime, params: Sequence[nn.Parameter]) -> Iterator[None]:
    """Surround the sharding of `params`, and so of the rest of their units, on all ranks."""
    access, reducer = runtime.access, runtime.reducer
    units = dict.fromkeys(home.unit for param in params if (home := home_of(param)))
    homes = [Home(unit, index) for unit in units for index in range(len(unit.params))]
    access.settle()
    pieces = {}
    for home in filter(access.untrained.exists, homes):
        precision = torch.promote_types(home.unit.plan.dtype, torch.float32)
        piece = access.piece(home, access.meet(home)[1], precision)
        pieces[home.unit.params[home.position]] = home, piece
    # The engine has not seen the others yet, so each rank has a plain gradient of its own.
    plain = {param: grad for param in params if (grad := local_grad(param)) is not None}
    yield
    for param, grad in plain.items():
        unit, index = own_home(param)
        reducer.put(
            reducer.gradient_of(unit), index, grad.to(param.device), reducer.last_correction
        )
    if any(runtime.passes.meet("sharding newly trainable parameters", bool(plain))[1]):
        runtime.flush()
    for param, (old, piece) in pieces.items():
        runtime.passes.meet("sharding newly trainable parameters")
        unit, index = new = own_home(param)
        whole = unit.flatten(index, shaped(old, assemble(runtime.passes, old, piece)))
        access.replace_piece(new, whole[unit.pieces[index].in_parameter])

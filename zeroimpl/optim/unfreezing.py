"""Taking gradients along when parameters that have become trainable move to new units."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from zeroimpl.sharding.gradients.access import assemble, shaped
from zeroimpl.sharding.parameters.info import ParamInfo, known_info, param_info
from zeroimpl.sharding.parameters.raw import local_grad
from zeroimpl.sharding.runtime import Runtime


@contextmanager
def moving_gradients(runtime: Runtime, params: Sequence[nn.Parameter]) -> Iterator[None]:
    """Surround the sharding of `params`, and so of the rest of their units, on all ranks."""
    access, reducer = runtime.access, runtime.reducer
    units = dict.fromkeys(info.unit for param in params if (info := param_info(param)))
    infos = [ParamInfo(unit, index) for unit in units for index in range(len(unit.params))]
    access.write_back()
    pieces = {}
    for info in filter(access.untrained.exists, infos):
        precision = torch.promote_types(info.unit.plan.dtype, torch.float32)
        piece = access.piece(info, access.meet(info)[1], precision)
        pieces[info.unit.params[info.position]] = info, piece
    # The engine has not seen the others yet, so each rank has a plain gradient of its own.
    plain = {param: grad for param in params if (grad := local_grad(param)) is not None}
    yield
    for param, grad in plain.items():
        unit, index = known_info(param)
        reducer.put(
            reducer.gradient_of(unit), index, grad.to(param.device), reducer.last_correction
        )
    if any(runtime.passes.barrier("sharding newly trainable parameters", bool(plain))[1]):
        runtime.flush()
    for param, (old, piece) in pieces.items():
        runtime.passes.barrier("sharding newly trainable parameters")
        unit, index = new = known_info(param)
        whole = unit.flatten(index, shaped(old, assemble(runtime.passes, old, piece)))
        access.replace_piece(new, whole[unit.pieces[index].in_parameter])

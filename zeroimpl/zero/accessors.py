"""Reading and writing one parameter's master weight, gradient and optimizer state.

In the names, `full` means the whole tensor, and `local` this rank's flat piece of it, which may be
empty. Getters return copies. Call these functions on every rank, and give a `full` setter the same
value on all. Only `safe_get_local_fp32_param` and `safe_get_local_optimizer_state` may be called on
one rank alone.

Gradients exist between backward and the step. They are averaged over the ranks, and have no loss
scale in them.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from zeroimpl.sharding.gradients.access import assemble, shaped
from zeroimpl.sharding.parameters.info import ParamInfo, name_of, param_info
from zeroimpl.sharding.parameters.raw import local_grad
from zeroimpl.storage.shard import Shard

T = TypeVar("T")


@torch.no_grad()
def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    if (info := param_info(param)) is None:
        return _widened(param)
    runtime = info.unit.owner
    runtime.passes.barrier(f"safe_get_full_fp32_param for {name_of(info)}")
    return shaped(info, assemble(runtime.passes, info, _master_piece(info)))


@torch.no_grad()
def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    info = sharded_info(param)
    return _checked(info, _master_piece(info))


@torch.no_grad()
def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _check_shape(value, param.shape)
    if (info := param_info(param)) is None:
        param.copy_(value)
    else:
        info.unit.owner.write(info, value)


@torch.no_grad()
def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    info = sharded_info(param)
    _check_piece(value, info)
    runtime = info.unit.owner
    runtime.passes.barrier(f"safe_set_local_fp32_param for {name_of(info)}")
    piece = value.to(param.device, torch.promote_types(param.dtype, torch.float32))
    info.unit.write(info.position, shaped(info, assemble(runtime.passes, info, piece)))


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Return None if the parameter has had no gradient on any rank since the last step."""
    info = param_info(param)
    if info is None:
        return None if (grad := local_grad(param)) is None else _widened(grad)
    piece = _gradient_piece(info)
    return None if piece is None else shaped(info, assemble(info.unit.owner.passes, info, piece))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    info = sharded_info(param)
    return _checked(info, _gradient_piece(info))


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _check_shape(value, param.shape)
    if (info := param_info(param)) is None:
        param.grad = value.to(param, copy=True)
    else:
        safe_set_local_grad(param, _own_piece(info, value))


@torch.no_grad()
def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    info = _trained_info(param)
    _check_piece(value, info)
    info.unit.owner.access.replace_piece(info, value.to(param.device, info.unit.update_dtype))


@torch.no_grad()
def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Set each gradient to `update_func(gradient, param)`, skipping parameters that have none."""
    for param in param_list:
        if (grad := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(grad, param))


@torch.no_grad()
def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Return None for a parameter that is not trained, and before its first update."""
    if not (info := sharded_info(param)).unit.plan.trainable:
        return None
    runtime, state = info.unit.owner, _state(info)
    purpose = f"safe_get_full_optimizer_state for {name_of(info)}"
    _, messages = runtime.passes.barrier(purpose, {key: s.dtype for key, s in state.items()})
    if not (known := {key: dtype for message in messages for key, dtype in message.items()}):
        return None
    if optim_state_key not in known:
        raise _unknown(optim_state_key, info, set(known))
    if optim_state_key in state:
        piece = state[optim_state_key].read(_span(info))
    else:
        piece = torch.zeros(0, dtype=known[optim_state_key])
    return shaped(info, assemble(runtime.passes, info, piece))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    info = sharded_info(param)
    shard = _state_shard(info, optim_state_key) if info.unit.plan.trainable else None
    return None if shard is None else _checked(info, shard.read(_span(info)))


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _check_shape(value, param.shape)
    safe_set_local_optimizer_state(param, _own_piece(_trained_info(param), value), optim_state_key)


@torch.no_grad()
def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    info = _trained_info(param)
    _check_piece(value, info)
    if safe_get_full_optimizer_state(param, optim_state_key) is None:  # so that all ranks raise
        raise RuntimeError(f"{name_of(info)} has no optimizer state yet. Take a step first.")
    if (shard := _state_shard(info, optim_state_key)) is not None:
        shard.write(value, _span(info))


def sharded_info(param: Tensor) -> ParamInfo:
    """Return a parameter's `ParamInfo`, or raise if it is not sharded."""
    if (info := param_info(param)) is None:
        raise ValueError("This tensor is not sharded. Pass a parameter of an engine's model.")
    return info


def _trained_info(param: Tensor) -> ParamInfo:
    info = sharded_info(param)
    if not info.unit.plan.trainable:
        raise ValueError(f"{name_of(info)} is not trained: it is frozen, or not in the optimizer.")
    return info


def _span(info: ParamInfo) -> slice:
    return info.unit.pieces[info.position].in_shard


def _checked(info: ParamInfo, piece: T) -> T:
    """Return a piece unless a swap file has failed. No vote follows a local read to report it."""
    info.unit.resources.stores.check()
    return piece


def _master_piece(info: ParamInfo) -> Tensor:
    info.unit.sync_master(_span(info))
    piece = info.unit.master.read(_span(info))
    return piece.to(torch.promote_types(piece.dtype, torch.float32))


@torch.no_grad()
def _gradient_piece(info: ParamInfo) -> Tensor | None:
    gradients = info.unit.owner.access
    if not info.unit.plan.trainable and not gradients.untrained.exists(info):
        return None
    gradients.write_back()
    used, unscale = gradients.sync_shards(info)
    precision = torch.promote_types(info.unit.plan.dtype, torch.float32)
    return gradients.piece(info, unscale, precision) if used else None


def _state(info: ParamInfo) -> dict[str, Shard]:
    state = info.unit.owner.optimizer_state
    return {} if state is None else state.elementwise(*info)


def _state_shard(info: ParamInfo, key: str) -> Shard | None:
    shards = _state(info)
    if shards and key not in shards:
        raise _unknown(key, info, set(shards))
    return shards.get(key)


def _unknown(key: str, info: ParamInfo, known: set[str]) -> ValueError:
    return ValueError(f'{name_of(info)} has no optimizer state "{key}"; it has {sorted(known)}.')


def _own_piece(info: ParamInfo, value: Tensor) -> Tensor:
    unit, index = info
    return unit.flatten(index, value)[unit.pieces[index].in_parameter]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _check_piece(value: Tensor, info: ParamInfo) -> None:
    _check_shape(value, (info.unit.pieces[info.position].length,))


def _check_shape(value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"The value must have shape {tuple(shape)}, not {tuple(value.shape)}.")

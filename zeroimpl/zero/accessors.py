"""Reading and writing one parameter's master weight, gradient and optimizer state.

`full` is the whole tensor, and `local` this rank's flat piece of it, which may be empty. Getters
return copies. Call these on every rank, with the same value for a `full` setter; only the getters
of a local weight and of local optimizer state may be called on one rank alone.

Gradients exist between backward and the step. They are averaged over ranks, and not scaled.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from zeroimpl.runtime.access import assemble, name_of, shaped
from zeroimpl.runtime.runtime import runtime_of
from zeroimpl.sharding.home import Home, home_of
from zeroimpl.sharding.raw import local_grad
from zeroimpl.storage.shard import Shard

T = TypeVar("T")


@torch.no_grad()
def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    if (home := home_of(param)) is None:
        return _widened(param)
    runtime = runtime_of(home)
    runtime.passes.meet(f"safe_get_full_fp32_param for {name_of(home)}")
    return shaped(home, assemble(runtime.passes, home, _master_piece(home)))


@torch.no_grad()
def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    home = _home(param)
    return _checked(home, _master_piece(home))


@torch.no_grad()
def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _check_shape(value, param.shape)
    if (home := home_of(param)) is None:
        param.copy_(value)
    else:
        home.unit.keeper.write(home, value)


@torch.no_grad()
def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    home = _home(param)
    _check_piece(value, home)
    runtime = runtime_of(home)
    runtime.passes.meet(f"safe_set_local_fp32_param for {name_of(home)}")
    piece = value.to(param.device, torch.promote_types(param.dtype, torch.float32))
    home.unit.write(home.position, shaped(home, assemble(runtime.passes, home, piece)))


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Return None if the parameter has had no gradient on any rank since the last step."""
    home = home_of(param)
    if home is None:
        return None if (grad := local_grad(param)) is None else _widened(grad)
    piece = _gradient_piece(home)
    return None if piece is None else shaped(home, assemble(runtime_of(home).passes, home, piece))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    home = _home(param)
    return _checked(home, _gradient_piece(home))


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _check_shape(value, param.shape)
    if (home := home_of(param)) is None:
        param.grad = value.to(param, copy=True)
    else:
        safe_set_local_grad(param, _own_piece(home, value))


@torch.no_grad()
def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    home = _trained_home(param)
    _check_piece(value, home)
    runtime_of(home).access.replace_piece(home, value.to(param.device, home.unit.master.dtype))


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
    if not (home := _home(param)).unit.plan.trainable:
        return None
    runtime, state = runtime_of(home), _state(home)
    purpose = f"safe_get_full_optimizer_state for {name_of(home)}"
    _, messages = runtime.passes.meet(purpose, {key: shard.dtype for key, shard in state.items()})
    if not (known := {key: dtype for message in messages for key, dtype in message.items()}):
        return None
    if optim_state_key not in known:
        raise _unknown(optim_state_key, home, set(known))
    if optim_state_key in state:
        piece = state[optim_state_key].read(_span(home))
    else:
        piece = torch.zeros(0, dtype=known[optim_state_key])
    return shaped(home, assemble(runtime.passes, home, piece))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    home = _home(param)
    shard = _state_shard(home, optim_state_key) if home.unit.plan.trainable else None
    return None if shard is None else _checked(home, shard.read(_span(home)))


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _check_shape(value, param.shape)
    safe_set_local_optimizer_state(param, _own_piece(_trained_home(param), value), optim_state_key)


@torch.no_grad()
def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    home = _trained_home(param)
    _check_piece(value, home)
    if safe_get_full_optimizer_state(param, optim_state_key) is None:  # so that all ranks raise
        raise RuntimeError(f"{name_of(home)} has no optimizer state yet. Take a step first.")
    if (shard := _state_shard(home, optim_state_key)) is not None:
        shard.write(value, _span(home))


def _home(param: Tensor) -> Home:
    if (home := home_of(param)) is None:
        raise ValueError("This tensor is not sharded. Pass a parameter of an engine's model.")
    return home


def _trained_home(param: Tensor) -> Home:
    home = _home(param)
    if not home.unit.plan.trainable:
        raise ValueError(
            f"{name_of(home)} is frozen or not in the optimizer, so it is not trained."
        )
    return home


def _span(home: Home) -> slice:
    return home.unit.pieces[home.position].in_shard


def _checked(home: Home, piece: T) -> T:
    """No vote follows a local read, so a disk that has failed must raise here."""
    home.unit.resources.stores.check()
    return piece


def _master_piece(home: Home) -> Tensor:
    home.unit.absorb_edits(_span(home))
    piece = home.unit.master.read(_span(home))
    return piece.to(torch.promote_types(piece.dtype, torch.float32))


@torch.no_grad()
def _gradient_piece(home: Home) -> Tensor | None:
    gradients = runtime_of(home).access
    if not home.unit.plan.trainable and not gradients.untrained.exists(home):
        return None
    gradients.settle()
    used, unscale = gradients.meet(home)
    precision = torch.promote_types(home.unit.plan.dtype, torch.float32)
    return gradients.piece(home, unscale, precision) if used else None


def _state(home: Home) -> dict[str, Shard]:
    state = runtime_of(home).optimizer_state
    return {} if state is None else state.elementwise(*home)


def _state_shard(home: Home, key: str) -> Shard | None:
    shards = _state(home)
    if shards and key not in shards:
        raise _unknown(key, home, set(shards))
    return shards.get(key)


def _unknown(key: str, home: Home, known: set[str]) -> ValueError:
    return ValueError(f'{name_of(home)} has no optimizer state "{key}"; it has {sorted(known)}.')


def _own_piece(home: Home, value: Tensor) -> Tensor:
    unit, index = home
    return unit.flatten(index, value)[unit.pieces[index].in_parameter]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _check_piece(value: Tensor, home: Home) -> None:
    _check_shape(value, (home.unit.pieces[home.position].length,))


def _check_shape(value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"The value must have shape {tuple(shape)}, not {tuple(value.shape)}.")

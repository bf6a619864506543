"""Reading and writing one parameter's master weight, gradient and optimizer state.

`full` is the whole tensor, and `local` this rank's flat piece of it, which may be empty. Getters
return copies. Call these on every rank, with the same value for a `full` setter; only the getters
of a local weight and of local optimizer state may be called on one rank alone.

Gradients exist between backward and the step. They are averaged over ranks, and not scaled.
"""

import torch
from torch import Tensor

from zeroimpl.runtime.access import assemble, name_of, shaped
from zeroimpl.runtime.runtime import runtime_of
from zeroimpl.sharding.parameter import Home, home_of, local_grad


@torch.no_grad()
def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    if (home := home_of(param)) is None:
        return _widened(param)
    runtime = runtime_of(home)
    runtime.passes.meet(f"safe_get_full_fp32_param for {name_of(home)}")
    return shaped(home, assemble(runtime.resources, home, safe_get_local_fp32_param(param)))


@torch.no_grad()
def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    unit, index = _home(param)
    unit.absorb_edits()
    return _widened(unit.master[unit.pieces[index].in_shard])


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
    home.unit.write(home.position, shaped(home, assemble(runtime.resources, home, piece)))


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Return None if the parameter has had no gradient on any rank since the last step."""
    home = home_of(param)
    if home is None or not home.unit.plan.trainable:
        return None if (grad := local_grad(param)) is None else _widened(grad)
    piece = safe_get_local_grad(param)
    return (
        None if piece is None else shaped(home, assemble(runtime_of(home).resources, home, piece))
    )


@torch.no_grad()
def safe_get_local_grad(param: Tensor) -> Tensor | None:
    home = _home(param)
    if not home.unit.plan.trainable:
        return None
    gradients = runtime_of(home).gradients
    gradients.settle()
    used, unscale = gradients.meet(home)
    return gradients.piece(home, unscale) if used else None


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
    runtime_of(home).gradients.replace_piece(home, value.to(home.unit.master))


@torch.no_grad()
def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Return None before the parameter's first update."""
    home = _trained_home(param)
    runtime, state = runtime_of(home), _state(param)
    keys = [key for key, value in state.items() if torch.is_tensor(value) and value.dim()]
    _, messages = runtime.passes.meet(f"safe_get_full_optimizer_state for {name_of(home)}", keys)
    if not (known := {key for message in messages for key in message}):
        return None
    if optim_state_key not in known:
        raise _unknown(optim_state_key, home, known)
    piece = state.get(optim_state_key, home.unit.master[:0])
    return shaped(home, assemble(runtime.resources, home, piece))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    piece = _state_piece(param, optim_state_key)
    return None if piece is None else piece.clone()


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _check_shape(value, param.shape)
    safe_set_local_optimizer_state(param, _own_piece(_trained_home(param), value), optim_state_key)


@torch.no_grad()
def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    home = _trained_home(param)
    _check_piece(value, home)
    if safe_get_full_optimizer_state(param, optim_state_key) is None:  # so that all ranks raise
        raise RuntimeError(f"{name_of(home)} has no optimizer state yet. Take a step first.")
    if (piece := _state_piece(param, optim_state_key)) is not None:
        piece.copy_(value)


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


def _state(param: Tensor) -> dict[str, Tensor]:
    optimizer = runtime_of(_trained_home(param)).optimizer
    assert optimizer is not None
    return optimizer.state.get(param, {})


def _state_piece(param: Tensor, key: str) -> Tensor | None:
    pieces = {k: v for k, v in _state(param).items() if torch.is_tensor(v) and v.dim()}
    if pieces and key not in pieces:
        raise _unknown(key, _home(param), set(pieces))
    return pieces.get(key)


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

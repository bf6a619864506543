"""The kernels in torch operations, for the devices and dtypes that native code does not cover.

They make many passes over memory where native code makes one. Like the CUDA kernels, they never
make the host wait for the device.
"""

import torch
from torch import Tensor

from zeroimpl.kernels.coefficients import Coefficients, Rule
from zeroimpl.kernels.tensors import Buffers

# Tensors are processed this many elements at a time, to bound the size of temporaries.
CHUNK = 1 << 22

# torch adds up a row of this length on one thread, so the sum does not depend on the thread count.
_ROW = 1 << 11

# As in csrc/rounding.h, where `exp_avg` and `exp_avg_sq` are the arrays 0 and 1.
_NOISE_RUN, _MASTER = 256, 2


def update(rule: Rule, c: Coefficients, buffers: Buffers, counter: int, keep_edits: bool) -> None:
    """Apply the arithmetic of csrc/update.h to 1-D tensors."""
    master, weight = buffers.master, buffers.weight
    if keep_edits and weight is not None:
        master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
    wide = master.to(torch.promote_types(master.dtype, torch.float32))
    grad = buffers.grad.to(wide.dtype) * c.grad_scale
    if c.l2:
        grad.add_(wide, alpha=c.l2)
    stored = {i: t for i, t in enumerate(buffers.state) if t is not None and rule.has[i]}
    state = {i: tensor.to(wide.dtype) for i, tensor in stored.items()}
    _apply_rule(rule, c, wide.mul_(c.decay), grad, state)
    results = {**state, _MASTER: wide}
    for array, tensor in {**stored, _MASTER: master}.items():
        if tensor.dtype != wide.dtype:
            noise = _noise(array, counter, len(tensor), tensor.device)
            tensor.copy_(_round_with(noise, results[array].float(), tensor.dtype))
    if weight is not None:
        weight.copy_(master)


def _apply_rule(
    rule: Rule, c: Coefficients, master: Tensor, grad: Tensor, state: dict[int, Tensor]
) -> None:
    """Update `master` and `state`, in which 0 is `exp_avg` and 1 is `exp_avg_sq`."""
    if rule is Rule.LION:
        average = state[0].mul(c.beta1).add_(grad, alpha=c.one_minus_beta1)
        state[0].mul_(c.beta2).add_(grad, alpha=c.one_minus_beta2)
        master.sub_(torch.where(average.isnan(), average, average.sign()), alpha=c.step_size)
        return
    direction = state[0].mul_(c.beta1).add_(grad, alpha=c.one_minus_beta1) if 0 in state else grad
    if rule is Rule.ADAM:
        state[1].mul_(c.beta2).addcmul_(grad, grad, value=c.one_minus_beta2)
        denominator = state[1].sqrt().mul_(c.root_correction).add_(c.eps)
        master.addcdiv_(direction, denominator, value=-c.step_size)
    elif rule is Rule.ADAGRAD:
        master.addcdiv_(grad, state[1].addcmul_(grad, grad).sqrt().add_(c.eps), value=-c.step_size)
    elif rule is Rule.NESTEROV:
        master.sub_(grad.add_(direction, alpha=c.beta1), alpha=c.step_size)
    else:
        master.sub_(direction, alpha=c.step_size)


def _noise(array: int, counter: int, length: int, device: torch.device) -> Tensor:
    """Return 16 bits for each of `length` counters: see Note [Stochastic rounding]."""
    skipped = counter % _NOISE_RUN
    hashes = torch.arange(counter - skipped, counter + length, _NOISE_RUN, device=device) + array
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # in int64 for uint32
        hashes = hashes & 0xFFFFFFFF
        hashes = (hashes ^ (hashes >> shift)) * (factor - 2**32)  # so that int64 holds it
    start, slope = ((hashes ^ (hashes >> 16)) & 0xFFFF).int(), ((hashes >> 16) & 0xFFFF).int()
    places = torch.arange(_NOISE_RUN, dtype=torch.int32, device=device)
    return (start[:, None] + slope[:, None] * places).view(-1)[skipped : skipped + length] & 0xFFFF


def _round_with(noise: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 values to ones that `dtype` holds, by adding noise and truncating."""
    if dtype == torch.bfloat16:
        rounded = ((value.view(torch.int32) + noise) & -0x10000).view(torch.float32)
    else:  # subnormals are rounded among the smallest normal numbers, which have their spacing
        tiny = torch.finfo(dtype).tiny
        shift = torch.where(value.abs() < tiny, torch.where(value < 0, -tiny, tiny), 0).float()
        bits = ((value + shift).view(torch.int32) + (noise >> 3)) & -0x2000
        rounded = bits.view(torch.float32) - shift
    return torch.where(value.isnan(), value, rounded)


def squared_norm(flat: Tensor) -> Tensor:
    """Return the sum of squares of a 1-D tensor in float64, added in a fixed order."""
    total = flat.new_zeros((), dtype=torch.float64)
    for chunk in flat.split(CHUNK):
        squares = chunk.double().square()
        whole = len(squares) - len(squares) % _ROW
        total += squares[:whole].view(-1, _ROW).sum(dim=1).sum() + squares[whole:].sum()
    return total

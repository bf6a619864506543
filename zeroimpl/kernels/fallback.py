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


def update(rule: Rule, c: Coefficients, buffers: Buffers, counter: int, keep_edits: bool) -> None:
    """Apply the arithmetic of csrc/update.h to 1-D tensors."""
    master, weight = buffers.master, buffers.weight
    if keep_edits and weight is not None:
        master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
    grad = buffers.grad.to(master.dtype) * c.grad_scale
    if c.l2:
        grad.add_(master, alpha=c.l2)
    stored = {i: t for i, t in enumerate(buffers.state) if t is not None and rule.has[i]}
    state = {i: tensor.to(master.dtype) for i, tensor in stored.items()}
    _apply_rule(rule, c, master.mul_(c.decay), grad, state)
    if any(tensor.dtype != master.dtype for tensor in stored.values()):
        noise = _noise(torch.arange(counter, counter + len(master), device=master.device))
        for i, tensor in stored.items():
            tensor.copy_(_round_with(noise >> 16 * i, state[i].float()))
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


def _noise(counter: Tensor) -> Tensor:
    """Hash the counters as in Note [Stochastic rounding] in csrc/update.h, in int64 for uint32."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        counter = counter & 0xFFFFFFFF
        counter = (counter ^ (counter >> shift)) * (factor - 2**32)  # so that int64 holds it
    counter = counter & 0xFFFFFFFF
    return counter ^ (counter >> 16)


def _round_with(noise: Tensor, value: Tensor) -> Tensor:
    """Round fp32 values to ones that bf16 holds, by adding 16 bits of noise and truncating."""
    bits = (value.view(torch.int32) + (noise & 0xFFFF).int()) & -0x10000
    return torch.where(value.isnan(), value, bits.view(torch.float32))


def squared_norm(flat: Tensor) -> Tensor:
    """Return the sum of squares of a 1-D tensor in float64, added in a fixed order."""
    total = flat.new_zeros((), dtype=torch.float64)
    for chunk in flat.split(CHUNK):
        squares = chunk.double().square()
        whole = len(squares) - len(squares) % _ROW
        total += squares[:whole].view(-1, _ROW).sum(dim=1).sum() + squares[whole:].sum()
    return total

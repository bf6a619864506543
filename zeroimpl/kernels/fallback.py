"""The kernels in torch operations, for the devices and dtypes that native code does not cover.

They make many passes where native code makes one, and never read a value back to the host.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from zeroimpl.kernels.buffers import Buffers
from zeroimpl.kernels.coefficients import Coefficients, Rule

# Callers' tensors are taken this many elements at a time, which bounds the temporaries.
CHUNK = 1 << 22

# torch shares the rows of a sum among threads but adds up a short row on one.
_ROW = 1 << 11


def update(rule: Rule, c: Coefficients, buffers: Buffers, counter: int, keep_edits: bool) -> None:
    """The arithmetic of csrc/update.h on 1-D tensors, one pass for each operation."""
    master, weight = buffers.master, buffers.weight
    if keep_edits and weight is not None:
        master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
    grad = buffers.grad.to(master.dtype) * c.grad_scale
    if c.l2:
        grad.add_(master, alpha=c.l2)
    stored = {i: t for i, t in enumerate(buffers.state) if t is not None and rule.has[i]}
    state = {i: tensor.to(master.dtype) for i, tensor in stored.items()}
    _RULES[rule](c, master.mul_(c.decay), grad, *state.values())
    if any(tensor.dtype != master.dtype for tensor in stored.values()):
        noise = _noise(torch.arange(counter, counter + len(master), device=master.device))
        for i, tensor in stored.items():
            tensor.copy_(_round_with(noise >> 16 * i, state[i].float()))
    if weight is not None:
        weight.copy_(master)


def _adam(
    c: Coefficients, master: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor
) -> None:
    exp_avg.mul_(c.beta1).add_(grad, alpha=c.one_minus_beta1)
    exp_avg_sq.mul_(c.beta2).addcmul_(grad, grad, value=c.one_minus_beta2)
    denominator = exp_avg_sq.sqrt().mul_(c.root_correction).add_(c.eps)
    master.addcdiv_(exp_avg, denominator, value=-c.step_size)


def _lion(c: Coefficients, master: Tensor, grad: Tensor, exp_avg: Tensor) -> None:
    average = exp_avg.mul(c.beta1).add_(grad, alpha=c.one_minus_beta1)
    exp_avg.mul_(c.beta2).add_(grad, alpha=c.one_minus_beta2)
    master.sub_(torch.where(average.isnan(), average, average.sign()), alpha=c.step_size)


def _momentum(c: Coefficients, master: Tensor, grad: Tensor, exp_avg: Tensor) -> None:
    _sgd(c, master, exp_avg.mul_(c.beta1).add_(grad, alpha=c.one_minus_beta1))


def _nesterov(c: Coefficients, master: Tensor, grad: Tensor, exp_avg: Tensor) -> None:
    exp_avg.mul_(c.beta1).add_(grad, alpha=c.one_minus_beta1)
    _sgd(c, master, grad.add_(exp_avg, alpha=c.beta1))


def _adagrad(c: Coefficients, master: Tensor, grad: Tensor, exp_avg_sq: Tensor) -> None:
    master.addcdiv_(grad, exp_avg_sq.addcmul_(grad, grad).sqrt().add_(c.eps), value=-c.step_size)


def _sgd(c: Coefficients, master: Tensor, grad: Tensor) -> None:
    master.sub_(grad, alpha=c.step_size)


_RULES: dict[Rule, Callable[..., None]] = {
    Rule.ADAM: _adam,
    Rule.LION: _lion,
    Rule.MOMENTUM: _momentum,
    Rule.NESTEROV: _nesterov,
    Rule.ADAGRAD: _adagrad,
    Rule.SGD: _sgd,
}


def _noise(counter: Tensor) -> Tensor:
    """See Note [Stochastic rounding] in csrc/update.h. torch lacks the arithmetic of uint32."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        counter = counter & 0xFFFFFFFF
        counter = (counter ^ (counter >> shift)) * (factor - 2**32)  # so that int64 holds it
    counter = counter & 0xFFFFFFFF
    return counter ^ (counter >> 16)


def _round_with(noise: Tensor, value: Tensor) -> Tensor:
    bits = (value.view(torch.int32) + (noise & 0xFFFF).int()) & -0x10000
    return torch.where(value.isnan(), value, bits.view(torch.float32))


def squared_norm(flat: Tensor) -> Tensor:
    """The sum of squares of a 1-D tensor, in float64 and in fixed rows."""
    total = flat.new_zeros((), dtype=torch.float64)
    for chunk in flat.split(CHUNK):
        squares = chunk.double().square()
        whole = len(squares) - len(squares) % _ROW
        total += squares[:whole].view(-1, _ROW).sum(dim=1).sum() + squares[whole:].sum()
    return total

"""Adam and AdamW in one pass over memory.

    grad        ----> x grad_scale --+
    master      <--------------------+--> rounded --> weight
    exp_avg     <--------------------+
    exp_avg_sq  <--------------------+

Both entry points check every argument first and then update, so a refusal changes nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.kernels import _native, cuda, fallback
from zeroimpl.kernels.buffers import DTYPE_CODES, AdamRow, checked, is_native
from zeroimpl.kernels.coefficients import AdamCoefficients, AdamSettings, adam_coefficients
from zeroimpl.kernels.paths import vector_path


class Segment(NamedTuple):
    """A run of elements that share a parameter group and a step count."""

    offset: int
    length: int
    group: int  # an index into the groups
    step: int  # the number of this update, counted from 1


class AdamBuffers(NamedTuple):
    """Contiguous tensors of one shape on one device. The moments have the master's dtype."""

    master: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    weight: Tensor | None = None


# Offset and length, in real elements, and what to multiply them by.
_Range = tuple[int, int, AdamCoefficients]


def adam_step(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    weight: Tensor | None,
    segments: Sequence[Segment],
    groups: Sequence[AdamSettings],
    grad_scale: float = 1.0,
    *,
    keep_edits: bool = False,
) -> None:
    """Update the `segments` of flat tensors of one length, with the gradient `grad * grad_scale`.

    `weight`, if given, receives the new master rounded to its dtype. `grad` and the elements
    outside the segments stay as they are. `keep_edits` is as in `adam_step_many`.
    """
    if master.dim() != 1:
        raise ValueError(f"master must be 1-D, but has shape {tuple(master.shape)}.")
    buffers = _checked_buffers(AdamBuffers(master, grad, exp_avg, exp_avg_sq, weight))
    _check_segments(segments, master.numel(), len(groups))
    reals = 2 if master.is_complex() else 1
    coefficients = {
        (group, step): adam_coefficients(groups[group], step, grad_scale)
        for group, step in {(segment.group, segment.step) for segment in segments}
    }
    ranges = [(s.offset * reals, s.length * reals, coefficients[s.group, s.step]) for s in segments]
    _run([(buffers, ranges)], keep_edits)


def adam_step_many(
    updates: Iterable[tuple[AdamBuffers, AdamSettings, int]], *, keep_edits: bool = False
) -> None:
    """Update whole tensors, given as (buffers, settings, step), which share threads or launches.

    With `keep_edits`, an element of a weight that is no longer its master rounded has been edited
    from outside, and the update starts from the weight instead.
    """
    coefficients = cache(adam_coefficients)
    work = []
    for given, settings, step in updates:
        buffers = _checked_buffers(given)
        work.append((buffers, [(0, buffers[0].numel(), coefficients(settings, step, 1.0))]))
    _run(work, keep_edits)


def _checked_buffers(buffers: AdamBuffers) -> list[Tensor]:
    """The tensors that are present, in order and as reals, once they are known to agree."""
    master = buffers.master
    shape, device, dtype = master.shape, master.device, master.dtype
    if dtype.to_real() not in (torch.float32, torch.float64):
        raise TypeError(f"master must have single or double precision, not {dtype}.")
    if buffers.exp_avg.dtype != dtype or buffers.exp_avg_sq.dtype != dtype:
        raise TypeError(f"exp_avg and exp_avg_sq must have the master's dtype, {dtype}.")
    tensors = []
    for name, tensor in zip(buffers._fields, buffers, strict=True):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, master {tuple(shape)}.")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, master on {device}.")
        if tensor.is_complex() != dtype.is_complex:
            raise TypeError(f"{name} is {tensor.dtype}, which does not go with a {dtype} master.")
        tensors.append(checked(name, tensor))
    return tensors


def _check_segments(segments: Sequence[Segment], size: int, group_count: int) -> None:
    end = 0
    for segment in sorted(segments):
        offset, length, group, _ = segment
        if offset < 0 or length < 0 or offset + length > size:
            raise ValueError(f"{segment} does not lie within {size} elements.")
        if not 0 <= group < group_count:
            raise ValueError(f"{segment} names none of the {group_count} groups.")
        if length:
            if offset < end:
                raise ValueError(f"{segment} overlaps another segment.")
            end = offset + length


def _run(work: Sequence[tuple[list[Tensor], list[_Range]]], keep_edits: bool) -> None:
    cpu_rows: list[AdamRow] = []
    gpu_rows: dict[int, list[AdamRow]] = defaultdict(list)
    written: list[Tensor] = []
    for tensors, ranges in work:
        master, native = tensors[0], all(map(is_native, tensors))
        if native and cuda.covers(master):
            gpu_rows[master.get_device()] += _rows(tensors, ranges, keep_edits)
        elif native and master.is_cpu:
            cpu_rows += _rows(tensors, ranges, keep_edits)
        else:
            _run_fallback(tensors, ranges, keep_edits)
            continue
        written += [master, *tensors[2:]]
    for device, rows in gpu_rows.items():
        cuda.adam(rows, device)
    if cpu_rows:
        _native.adam(vector_path(), cpu_rows, torch.get_num_threads())
    torch.autograd.graph.increment_version(written)


def _rows(tensors: list[Tensor], ranges: list[_Range], keep_edits: bool) -> list[AdamRow]:
    master, grad, exp_avg, exp_avg_sq, *weight = (tensor.data_ptr() for tensor in tensors)
    grad_dtype, weight_dtype = tensors[1].dtype, tensors[-1].dtype
    return [
        (
            master + offset * 4,
            grad + offset * grad_dtype.itemsize,
            exp_avg + offset * 4,
            exp_avg_sq + offset * 4,
            weight[0] + offset * weight_dtype.itemsize if weight else 0,
            length,
            DTYPE_CODES[grad_dtype],
            DTYPE_CODES[weight_dtype],
            keep_edits and bool(weight),
            coefficients,
        )
        for offset, length, coefficients in ranges
    ]


@torch.no_grad()
def _run_fallback(tensors: list[Tensor], ranges: list[_Range], keep_edits: bool) -> None:
    for offset, length, coefficients in ranges:
        chunks = [t.view(-1)[offset : offset + length].split(fallback.CHUNK) for t in tensors]
        for chunk in zip(*chunks, strict=True):
            fallback.adam_update(coefficients, *chunk, keep_edits=keep_edits)

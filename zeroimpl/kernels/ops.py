"""The kernels' entry points. Each checks its arguments, and calls CPU, CUDA or fallback code.

`fused_step` and `fused_step_many` run Adam, Lion, Adagrad or SGD in one pass over memory:

    grad        ----> x grad_scale --+
    master      <--------------------+--> rounded --> weight
    exp_avg     <--------------------+    all but Adagrad and SGD without momentum
    exp_avg_sq  <--------------------+    Adam and Adagrad

A master in bf16 or fp16 is its own weight. Like bf16 state, it is rounded stochastically, and the
arithmetic is in fp32 all the same.

They check every argument before they update anything, so an error leaves all tensors unchanged.
`squared_norm` gives the gradient norm, which is also the overflow check. `copy_past_cache` fills a
checkpoint's buffers.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from zeroimpl.kernels import _native, cuda, fallback
from zeroimpl.kernels.coefficients import Coefficients, Rule, Settings, coefficients
from zeroimpl.kernels.cpu import vector_path
from zeroimpl.kernels.tensors import (
    DTYPE_CODES,
    Buffers,
    Row,
    checked_reals,
    is_native,
    is_plain,
    require_contiguous,
)

# How far the rounding counter moves in each step. Multiples of 2^32 over the golden ratio are
# spread as evenly as possible, so that steps get unrelated noise. It is a whole number of runs of
# counters, so that the kernel's strips start at the same elements in every step.
_STEP_STRIDE = 0x9E377900


class Segment(NamedTuple):
    """A run of elements that share a parameter group and a step count."""

    offset: int
    length: int
    group: int  # an index into the groups
    step: int  # the number of this update, counted from 1
    in_parameter: int = 0  # its offset in its parameter, which seeds the stochastic rounding


# A segment as native code takes it: offset and length in real elements, the rounding counter of its
# first element, the rule and its coefficients.
_Range = tuple[int, int, int, Rule, Coefficients]


def fused_step(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor | None,
    exp_avg_sq: Tensor | None,
    weight: Tensor | None,
    segments: Sequence[Segment],
    groups: Sequence[Settings],
    grad_scale: float = 1.0,
    *,
    keep_edits: bool = False,
    threads: int | None = None,
    into: tuple[Tensor, Tensor | None, Tensor | None] | None = None,
) -> None:
    """Update the `segments` of flat tensors of one length, with the gradient `grad * grad_scale`.

    `weight`, if given, receives the new master rounded to its dtype. `grad` and the elements
    outside the segments stay as they are. `keep_edits` is as in `fused_step_many`. `threads` is the
    most CPU threads to use, by default torch's number.

    With `into`, the new master, `exp_avg` and `exp_avg_sq` of the segments go to these three
    tensors, and the old ones are only read. State that a segment's rule does not use is not copied.
    """
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, got {threads}.")
    if master.dim() != 1:
        raise ValueError(f"master must be 1-D, but has shape {tuple(master.shape)}.")
    _check_segments(segments, master.numel(), len(groups))
    updates = {
        (group, step): (groups[group].rule, coefficients(groups[group], step, grad_scale))
        for group, step in {(segment.group, segment.step) for segment in segments}
    }
    rules = {rule for rule, _ in updates.values()}
    buffers = _checked_buffers(Buffers(master, grad, exp_avg, exp_avg_sq, weight), rules)
    reals = 2 if master.is_complex() else 1
    ranges = [
        (offset * reals, length * reals, _counter(step, first), *updates[group, step])
        for offset, length, group, step, first in segments
    ]
    if into is None:
        _run([(buffers, ranges)], keep_edits, threads)
    else:
        target = _checked_buffers(Buffers(into[0], grad, into[1], into[2], weight), rules)
        _check_target(buffers, target)
        _run_into(buffers, target, ranges, keep_edits, threads)


def fused_step_many(
    updates: Iterable[tuple[Buffers, Settings, int]], *, keep_edits: bool = False
) -> None:
    """Update whole tensors, each given as (buffers, settings, step), in one native call a device.

    With `keep_edits`, an element of a weight that differs from its rounded master is taken to have
    been edited by the script, and its update starts from the weight instead of the master.
    """
    # `typed`, because the settings of two rules are equal as tuples if their numbers are.
    cached = lru_cache(maxsize=None, typed=True)(coefficients)
    work = []
    for given, settings, step in updates:
        rule, numbers = settings.rule, cached(settings, step, 1.0)
        buffers = _checked_buffers(given, [rule])
        work.append((buffers, [(0, buffers.master.numel(), _counter(step, 0), rule, numbers)]))
    _run(work, keep_edits)


def _counter(step: int, in_parameter: int) -> int:
    """Return the counter that seeds an element's noise: see Note [Stochastic rounding]."""
    return (step * _STEP_STRIDE + in_parameter) % 2**32


def _checked_buffers(buffers: Buffers, rules: Iterable[Rule]) -> Buffers:
    """Check that the tensors suit each other and the rules, and return them as real tensors."""
    master = buffers.master
    shape, device, dtype = master.shape, master.device, master.dtype
    if dtype not in DTYPE_CODES and dtype.to_real() not in (torch.float32, torch.float64):
        raise TypeError(f"master must be 16-bit, or have single or double precision, not {dtype}.")
    if dtype.itemsize == 2 and buffers.weight is not None:
        raise TypeError(f"A {dtype} master is its own weight, so weight must be None.")
    wide = torch.promote_types(dtype, torch.float32)
    state = {tensor.dtype for tensor in buffers.state if tensor is not None}
    if len(state) > 1 or not state <= {wide, torch.bfloat16}:
        raise TypeError(
            f"With a {dtype} master, exp_avg and exp_avg_sq must both be {wide}, or both bfloat16."
        )
    for rule in rules:
        for name, needed in zip(("exp_avg", "exp_avg_sq"), rule.has, strict=True):
            if needed and getattr(buffers, name) is None:
                raise ValueError(f"The rule {rule.name} needs {name}, which is None.")
    tensors = []
    for name, tensor in zip(buffers._fields, buffers, strict=True):
        if tensor is not None:
            if tensor.shape != shape:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, master {tuple(shape)}.")
            if tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, master on {device}.")
            if tensor.is_complex() != dtype.is_complex:
                raise TypeError(
                    f"{name} is {tensor.dtype}, which does not go with a {dtype} master."
                )
        tensors.append(None if tensor is None else checked_reals(name, tensor))
    return Buffers._make(tensors)


def _check_target(buffers: Buffers, target: Buffers) -> None:
    for name, old, new in zip(buffers._fields, buffers, target, strict=True):
        if old is not None and new is not None and new.dtype != old.dtype:
            raise TypeError(f"{name} is {old.dtype}, but its tensor in `into` is {new.dtype}.")


def _check_segments(segments: Sequence[Segment], size: int, group_count: int) -> None:
    end = 0
    for segment in sorted(segments):
        offset, length, group, _, _ = segment
        if offset < 0 or length < 0 or offset + length > size:
            raise ValueError(f"{segment} does not lie within {size} elements.")
        if not 0 <= group < group_count:
            raise ValueError(f"{segment} names none of the {group_count} groups.")
        if length:
            if offset < end:
                raise ValueError(f"{segment} overlaps another segment.")
            end = offset + length


def _run(
    work: Sequence[tuple[Buffers, list[_Range]]], keep_edits: bool, threads: int | None = None
) -> None:
    """Send each update to its back end, and move the version counters of what native code wrote."""
    cpu_rows: list[Row] = []
    gpu_rows: dict[int, list[Row]] = defaultdict(list)
    written: list[Tensor] = []
    for buffers, ranges in work:
        tensors = [tensor for tensor in buffers if tensor is not None]
        master, native = buffers.master, all(map(is_native, tensors))
        if native and cuda.can_run_on(master):
            gpu_rows[master.get_device()] += _rows(buffers, ranges, keep_edits)
        elif native and master.is_cpu:
            cpu_rows += _rows(buffers, ranges, keep_edits)
        else:
            _run_fallback(buffers, ranges, keep_edits)
            continue
        written += [master, *tensors[2:]]
    for device, rows in gpu_rows.items():
        cuda.update(rows, device)
    if cpu_rows:
        _native.update(vector_path(), cpu_rows, threads or torch.get_num_threads())
    torch.autograd.graph.increment_version(written)


def _run_into(
    buffers: Buffers, target: Buffers, ranges: list[_Range], keep_edits: bool, threads: int | None
) -> None:
    """Update out of place. Only the CPU kernel does so itself; the others update a copy."""
    if not all(t.is_cpu and is_native(t) for t in (*buffers, *target) if t is not None):
        for offset, length, _, rule, _ in ranges:
            pairs = zip(
                (buffers.master, *buffers.state), (target.master, *target.state), strict=True
            )
            for (old, new), used in zip(pairs, (True, *rule.has), strict=True):
                if used and old is not None and new is not None:
                    span = slice(offset, offset + length)
                    new.detach().view(-1)[span].copy_(old.detach().view(-1)[span])
        _run([(target, ranges)], keep_edits, threads)
        return
    into = [(row[0] or row[4], row[2], row[3]) for row in _rows(target, ranges, keep_edits)]
    rows = _rows(buffers, ranges, keep_edits)
    _native.update(vector_path(), rows, threads or torch.get_num_threads(), into)
    written = (target.master, *target.state, target.weight)
    torch.autograd.graph.increment_version([t for t in written if t is not None])


def _rows(buffers: Buffers, ranges: list[_Range], keep_edits: bool) -> list[Row]:
    master, grad, exp_avg, exp_avg_sq, weight = (0 if t is None else t.data_ptr() for t in buffers)
    grad_dtype = buffers.grad.dtype
    weight_dtype = torch.float32 if buffers.weight is None else buffers.weight.dtype
    if buffers.master.itemsize == 2:  # native code takes it as a weight that has no master
        master, weight, weight_dtype, keep_edits = 0, master, buffers.master.dtype, False
    state_dtype = next((t.dtype for t in buffers.state if t is not None), torch.float32)
    return [
        (
            master and master + offset * 4,
            grad + offset * grad_dtype.itemsize,
            exp_avg and exp_avg + offset * state_dtype.itemsize,
            exp_avg_sq and exp_avg_sq + offset * state_dtype.itemsize,
            weight and weight + offset * weight_dtype.itemsize,
            length,
            DTYPE_CODES[grad_dtype],
            DTYPE_CODES[weight_dtype],
            DTYPE_CODES[state_dtype],
            rule,
            keep_edits and bool(weight),
            counter,
            numbers,
        )
        for offset, length, counter, rule, numbers in ranges
    ]


@torch.no_grad()
def _run_fallback(buffers: Buffers, ranges: list[_Range], keep_edits: bool) -> None:
    for offset, length, counter, rule, numbers in ranges:
        for done in range(0, length, fallback.CHUNK):
            span = slice(offset + done, offset + min(done + fallback.CHUNK, length))
            chunk = Buffers._make(None if t is None else t.view(-1)[span] for t in buffers)
            fallback.update(rule, numbers, chunk, counter + done, keep_edits)


def squared_norm(tensor: Tensor) -> Tensor:
    """Return the sum of squares of a contiguous tensor, as a 0-d float64 tensor on its device.

    The sum runs in float64 over fixed blocks, so the thread count does not change it. For elements
    of up to 32 bits, it is finite exactly when they all are.
    """
    tensor = checked_reals("tensor", tensor)
    if is_native(tensor) and cuda.can_run_on(tensor):
        return cuda.squared_norm(tensor)
    if not (is_native(tensor) and tensor.is_cpu):
        return fallback.squared_norm(tensor.detach().view(-1))
    total = _native.squared_norm(
        vector_path(),
        tensor.data_ptr(),
        DTYPE_CODES[tensor.dtype],
        tensor.numel(),
        torch.get_num_threads(),
    )
    return torch.scalar_tensor(total, dtype=torch.float64, device=tensor.device)


def copy_past_cache(target: memoryview, source: Tensor) -> None:
    """Copy the bytes of a contiguous CPU tensor to a separate buffer of the same size.

    The stores bypass the cache, which is faster for data that is not read soon: see
    csrc/cpu/copy.h.
    """
    require_contiguous("source", source)
    if not (is_plain(source) and source.is_cpu and source.nbytes == target.nbytes):
        raise ValueError(f"source must be a plain CPU tensor of {target.nbytes} bytes.")
    _native.copy_past_cache(target, source.data_ptr(), torch.get_num_threads())

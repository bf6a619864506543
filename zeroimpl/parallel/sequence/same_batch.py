"""Checking that the ranks of a sequence group have been given the same batch."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from zeroimpl.parallel.sequence.exchange import meeting
from zeroimpl.parallel.sequence.sliced import Sliced
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import tree_leaves

_SAMPLES = 64
_TOLERANCE = 0.1
"""Floating-point inputs may have been computed on each rank, and so may have been rounded apart."""


class SameBatch:
    """The roll call with which a decoder's forward starts. All ranks make it."""

    def __init__(self, runtime: Runtime, what: str) -> None:
        self.meeting = meeting(runtime, f"starting a forward of {what}", 1 + _SAMPLES)
        self._runtime = runtime

    def check(self, outermost: Any, inner: Any) -> None:
        """Raise on all ranks of the group, unless they have the same tensors in their arguments.

        Args:
            outermost: the arguments that the script has passed.
            inner: the decoder's. Its floating-point ones may differ by each rank's dropout.
        """
        digest, given = xxhash.xxh3_64(), _tensors(outermost)
        for tensor in {id(tensor): tensor for tensor in (*given, *_tensors(inner))}.values():
            digest.update(str(tuple(tensor.shape)).encode())
            if not tensor.is_floating_point():
                digest.update(tensor.cpu().contiguous().numpy().tobytes())
        floats = [t for t in given if t.is_floating_point() and t.numel() and type(t) is not Sliced]
        samples = torch.zeros(_SAMPLES, dtype=torch.float64, device="cpu")
        samples += sum(map(_samples, floats))
        message = torch.tensor([digest.intdigest() >> 1], device="cpu")
        answers = self.meeting.enter(torch.cat([message, samples.view(torch.int64)]))
        all_samples = answers[:, 1:].contiguous().view(torch.float64)
        apart = (all_samples - all_samples[0]).norm(dim=1) > _TOLERANCE * all_samples[0].norm()
        if (differing := apart | (answers[:, 0] != answers[0, 0])).any():
            self._refuse(int(differing.nonzero()[0]))

    def _refuse(self, other: int) -> None:
        control = self._runtime.passes.control
        group = next(group for group in self.meeting.groups if control.rank in group)
        first, second = (control.global_ranks[group[n]] for n in (0, other))
        raise ValueError(
            f"Ranks {first} and {second} were given different batches, but with "
            f"sequence_parallel_size {len(group)} they share one, which the engine slices. Use "
            "engine.deepspeed_io(dataset), or choose each rank's data by engine.dp_rank of "
            "engine.dp_world_size, and seed a random collator by it too. With Trainer or "
            "Accelerate, remove that key and pass "
            f'ParallelismConfig(sp_backend="deepspeed", sp_size={len(group)}).'
        )


def _tensors(value: Any) -> list[Tensor]:
    """A mapping's come in the order of its keys, since the ranks may have built it in any."""
    if isinstance(value, Mapping):
        return [tensor for key in sorted(value, key=str) for tensor in _tensors(value[key])]
    found = []
    for leaf in tree_leaves(value, is_leaf=lambda node: isinstance(node, Mapping)):
        if isinstance(leaf, Tensor | Mapping):
            found += [leaf] if isinstance(leaf, Tensor) else _tensors(leaf)
    return found


def _samples(tensor: Tensor) -> Tensor:
    """Add up the elements in `_SAMPLES` bins, with signs that cancel what all batches share."""
    flat = tensor.detach().flatten().float().nan_to_num(0.0, 0.0, 0.0).clamp(-1e4, 1e4)
    flat = torch.nn.functional.pad(flat, (0, -len(flat) % (2 * _SAMPLES)))
    plus, minus = flat.view(-1, 2, _SAMPLES).sum(0)
    return (plus - minus).cpu().double()

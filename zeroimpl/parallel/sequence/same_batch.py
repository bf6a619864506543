"""Checking that the ranks of a sequence group have been given the same batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from zeroimpl.parallel.sequence.exchange import meeting
from zeroimpl.parallel.sequence.sliced import Sliced
from zeroimpl.sharding.runtime import Runtime
from zeroimpl.torch_private import tree_leaves

EMBEDDED = "inputs_embeds"
_HEADER = 3
"""Before the samples: a digest, whether gradients are on, and a digest of the embedded tokens."""
_SAMPLES = 64
_TOLERANCE = 0.1
"""Floating-point inputs may have been computed on each rank, and so may have been rounded apart."""


class SameBatch:
    """The roll call with which a decoder's forward starts. All ranks make it."""

    def __init__(self, runtime: Runtime, what: str) -> None:
        self.meeting = meeting(runtime, f"starting a forward of {what}", _HEADER + _SAMPLES)
        self._runtime = runtime

    def check(self, outermost: Any, inner: Mapping[str, Any]) -> bool:
        """Raise on all ranks of the group, unless they have the same tensors in their arguments.

        Args:
            outermost: the arguments that the script has passed.
            inner: the decoder's. Its floating-point ones may differ by each rank's dropout.

        Returns:
            Whether the decoder's `inputs_embeds` need a gradient, and are the same on all ranks.
        """
        answers = self.meeting.enter(_message(outermost, inner))
        if len(set(with_gradients := answers[:, 1].tolist())) > 1:
            training, evaluating = (self._name(with_gradients.index(flag)) for flag in (1, 0))
            raise RuntimeError(
                f"Ranks {training} and {evaluating} are {self.meeting.name}, but rank {evaluating} "
                "without gradients. With sequence_parallel_size, each computes a slice of the "
                "other's forward. Evaluate on all ranks of a group, even if only one prints."
            )
        all_samples = answers[:, _HEADER:].contiguous().view(torch.float64)
        apart = (all_samples - all_samples[0]).norm(dim=1) > _TOLERANCE * all_samples[0].norm()
        if (differing := apart | (answers[:, 0] != answers[0, 0])).any():
            self._refuse(int(differing.nonzero()[0]))
        return bool(answers[0, 2] >= 0) and len(set(answers[:, 2].tolist())) == 1

    def _name(self, place: int) -> int:
        """Return the number by which the user knows a rank of this group."""
        control = self._runtime.passes.control
        group = next(group for group in self.meeting.groups if control.rank in group)
        return control.global_ranks[group[place]]

    def _refuse(self, other: int) -> None:
        first, second, size = self._name(0), self._name(other), self.meeting.group.size
        raise ValueError(
            f"Ranks {first} and {second} were given different batches, but with "
            f"sequence_parallel_size {size} they share one, which the engine slices. Use "
            "engine.deepspeed_io(dataset), or choose each rank's data by engine.dp_rank of "
            "engine.dp_world_size, and seed a random collator by it too. With Trainer or "
            "Accelerate, remove that key and pass "
            f'ParallelismConfig(sp_backend="deepspeed", sp_size={size}).'
        )


def _message(outermost: Any, inner: Mapping[str, Any]) -> Tensor:
    """Return the header, and the samples of the script's floating-point arguments."""
    digest, given = xxhash.xxh3_64(), _tensors(outermost)
    tensors = {id(tensor): tensor for tensor in (*given, *_tensors(inner))}.values()
    digest.update(str([tuple(tensor.shape) for tensor in tensors]).encode())
    floats = [tensor for tensor in given if _can_sample(tensor)]
    embedded = [t for t in _tensors(inner.get(EMBEDDED)) if _can_sample(t) and t.requires_grad]
    exact = [tensor for tensor in tensors if not tensor.is_floating_point()]
    on_host = _bytes_on_host([*map(_samples, floats + embedded), *exact])
    samples = torch.zeros(_SAMPLES, dtype=torch.float64, device="cpu")
    samples += sum(part.view(torch.float32) for part in on_host[: len(floats)])
    for part in on_host[len(floats + embedded) :]:
        digest.update(part.numpy().data)
    of_embedded = xxhash.xxh32_intdigest(on_host[len(floats)].numpy().data) if embedded else -1
    header = [digest.intdigest() >> 1, torch.is_grad_enabled(), of_embedded]
    return torch.cat([torch.tensor(header, device="cpu"), samples.view(torch.int64)])


def _can_sample(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0 and type(tensor) is not Sliced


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
    return plus - minus


def _bytes_on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the bytes of each tensor. They travel together, so the host waits only once."""
    found: dict[int, Tensor] = {}
    for device in {tensor.device for tensor in tensors}:
        parts = {n: _bytes(tensor) for n, tensor in enumerate(tensors) if tensor.device == device}
        arrived = torch.cat([*parts.values()]).cpu().split([*map(len, parts.values())])
        found.update(zip(parts, arrived, strict=True))
    return [found[number] for number in range(len(tensors))]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)

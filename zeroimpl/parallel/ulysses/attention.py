"""`DistributedAttention`: a script's own attention, between the two all-to-alls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroimpl.parallel.sequence.heads import Share
from zeroimpl.parallel.ulysses.meetings import Layer, layer_of
from zeroimpl.torch_private import uncompiled, uncompiled_itself


class DistributedAttention(nn.Module):
    """Takes this rank's tokens with all heads, and attends over all tokens with some of the heads.

    The ranks may have different numbers of tokens, and the heads need not divide among them.

    Args:
        local_attention: called with a query, a key and a value in the caller's layout, and any
            further arguments. It returns that layout, or with the heads and their width merged.
        sequence_process_group: the ranks that share the sequence, in the order of their tokens.
        scatter_idx: the dimension of the heads.
        gather_idx: the dimension of the tokens. If the heads are in dimension 2, 0 and 1 both mean
            whichever of the two is not `batch_dim_idx`.
        sp_stream: a stream on which the script computes the inputs. The all-to-alls wait for it.
        num_kv_heads: it is only checked, since the key shows how many heads it has.
        validate_shards: raise if the ranks have different numbers of tokens.
    """

    def __init__(
        self,
        local_attention: Callable[..., Tensor],
        sequence_process_group: dist.ProcessGroup | None,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        if sorted((scatter_idx, gather_idx)) not in ([0, 2], [1, 2]):
            raise ValueError(
                "Of scatter_idx, for the heads, and gather_idx, for the tokens, one must be 2 and "
                f"the other 0 or 1. They are {scatter_idx} and {gather_idx}."
            )
        self.local_attn, self._group = local_attention, _Shared(sequence_process_group)
        self.scatter_idx, self.gather_idx, self.sp_stream = scatter_idx, gather_idx, sp_stream
        self.num_kv_heads, self.validate_shards = num_kv_heads, validate_shards

    @property
    def spg(self) -> dist.ProcessGroup | None:
        return self._group.value

    @spg.setter
    def spg(self, group: dist.ProcessGroup | None) -> None:
        self._group = _Shared(group)

    @uncompiled_itself
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch_dim_idx: int,
        rotary_pos_emb: Sequence[Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Return the output for this rank's tokens.

        Args:
            query: (batch, tokens, heads, width) by default, as are `key` and `value`.
            batch_dim_idx: 0, or 1 for (tokens, batch, heads, width).
            rotary_pos_emb: the cosines and the sines of all tokens, by which to rotate the query
                and the key. Their first two dimensions are in the other order than the query's.
            args: for `local_attention`, as are `kwargs`. A mask must be that of all tokens.
        """
        dims = self._dimensions(query, key, value, batch_dim_idx)
        self._wait_for_stream(query, key, value)
        merged = False

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            nonlocal merged
            heads = query.shape[2]
            query, key, value = (t.movedim((0, 1, 2), dims) for t in (query, key, value))
            if rotary_pos_emb is not None:
                cos, sin = (table.transpose(0, 1) for table in rotary_pos_emb[:2])
                query, key = _rotated(query, cos, sin), _rotated(key, cos, sin)
            tensors = (tensor.contiguous() for tensor in (query, key, value))  # for `view`
            output = self.local_attn(*tensors, *args, **kwargs)
            if merged := output.dim() == 3:
                return output.unflatten(2, (heads, -1)).transpose(1, batch_dim_idx)
            return output.movedim(dims, (0, 1, 2))

        tensors = [tensor.movedim(dims, (0, 1, 2)) for tensor in (query, key, value)]
        if dist.get_world_size(self.spg) == 1:
            output = attend(*tensors)
        else:
            output = self._split(layer_of(self, self.spg), attend, *tensors)
        if self.sp_stream is not None and output.requires_grad:
            output.register_hook(self._wait_for_stream)
        if merged:
            return output.transpose(1, batch_dim_idx).flatten(2).contiguous()
        return output.movedim((0, 1, 2), dims).contiguous()

    @uncompiled_itself
    def _split(
        self, layer: Layer, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Tensors here are (tokens, batch, heads, width)."""
        if len(query) == len(key) and not self.validate_shards:
            return layer.split(lambda *given: attend(*given[:3]), query, key, value)
        queries, keys = layer.lengths(len(query)), layer.lengths(len(key))
        if self.validate_shards and (len(set(queries)) > 1 or len(set(keys)) > 1):
            raise ValueError(
                f"validate_shards is on, but the ranks have {queries} tokens in their queries and "
                f"{keys} in their keys. Turn it off, since the slices need not be equal."
            )

        # Queries and keys travel in one message, so for cross-attention the shorter are padded.
        def attend_unpadded(query: Tensor, key: Tensor, value: Tensor, share: Share) -> Tensor:
            def unpadded(tensor: Tensor, lengths: Sequence[int]) -> Tensor:
                parts = zip(tensor.split(list(share.lengths)), lengths, strict=True)
                return torch.cat([part[:length] for part, length in parts])

            output = attend(unpadded(query, queries), unpadded(key, keys), unpadded(value, keys))
            return torch.cat(list(map(_padded, output.split(queries), share.lengths)))

        padded = (_padded(t, max(len(query), len(key))) for t in (query, key, value))
        return layer.split(attend_unpadded, *padded)[: len(query)]

    @uncompiled
    def _dimensions(self, query: Tensor, key: Tensor, value: Tensor, batch: int) -> tuple[int, ...]:
        """Check the arguments, and return the dimensions of the tokens, the batch and the heads."""
        if batch not in (0, 1) or any(tensor.dim() != 4 for tensor in (query, key, value)):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
            raise ValueError(
                "DistributedAttention needs a query, a key and a value of four dimensions, and a "
                f"batch_dim_idx of 0 or 1. It has got {shapes}, and {batch!r}."
            )
        tokens, heads = (1 - batch, 2) if self.scatter_idx == 2 else (2, 1 - batch)
        if query.shape[heads] < (ranks := dist.get_world_size(self.spg)):
            raise ValueError(
                f"DistributedAttention cannot divide {query.shape[heads]} heads among {ranks} "
                "ranks. Use a smaller sequence group."
            )
        if self.num_kv_heads and key.shape[heads] % self.num_kv_heads:
            raise ValueError(
                f"num_kv_heads is {self.num_kv_heads}, but the key has {key.shape[heads]} heads. "
                "Correct it, or leave it out."
            )
        return tokens, batch, heads

    @uncompiled
    def _wait_for_stream(self, *tensors: Tensor) -> None:
        """Megatron-DeepSpeed also marks the tensors that it has made there with a `done_event`."""
        if self.sp_stream is not None:
            device = tensors[0].device
            stream = torch.get_device_module(device).current_stream(device)
            stream.wait_stream(self.sp_stream)
            for tensor in tensors:
                if (event := getattr(tensor, "done_event", None)) is not None:
                    stream.wait_event(event)


def has_distributed_attention(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedAttention) for module in model.modules())


class _Shared:
    """Holds a process group, which cannot be copied, so that a model that has one can be."""

    def __init__(self, value: dist.ProcessGroup | None) -> None:
        self.value = value

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


def _rotated(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first half of the elements that the tables cover against the second half."""
    covered, rest = tensor[..., : cos.shape[-1]], tensor[..., cos.shape[-1] :]
    first, second = covered.chunk(2, -1)
    return torch.cat([covered * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def _padded(tensor: Tensor, length: int) -> Tensor:
    return nn.functional.pad(tensor, (0, 0, 0, 0, 0, 0, 0, length - len(tensor)))

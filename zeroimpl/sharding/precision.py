"""Which dtype each parameter and buffer has during training."""

import re
from typing import cast

import torch
from torch import Tensor, nn

from zeroimpl.config import Config
from zeroimpl.sharding.adapters import adapted_weights, plain_tensors


def named_dtype(name: str | None) -> torch.dtype | None:
    return None if name is None else getattr(torch, name)


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which the optimizer updates such weights, which has at least 32 bits."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def dtype_without_master(config: Config) -> torch.dtype | None:
    """Return the 16-bit dtype whose weights are to be trained with no fp32 copy, if there is one.

    Their shard is then the master, as it is for fp32 weights. The fused kernel widens each element
    for the update, and rounds it stochastically.
    """
    if config.key_for_16_bit_masters() is None:
        return None
    return torch.float16 if config.fp16.enabled else torch.bfloat16


def gradient_dtypes(config: Config, dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes in which the gradients of such weights are accumulated, and reduced."""
    if dtype.is_complex:
        return dtype, dtype
    accumulated = named_dtype(config.data_types.grad_accum_dtype) or dtype
    in_groups = (
        config.seq_parallel_communication_data_type if config.sequence_parallel_size > 1 else None
    )
    return accumulated, named_dtype(in_groups or config.communication_data_type) or dtype


class Precision:
    """Applies the config's `fp16`, `bf16` and `data_types` blocks to the tensors of one model."""

    def __init__(self, config: Config, model: nn.Module) -> None:
        self.dtype: torch.dtype | None = None
        """The dtype of floating-point parameters. None leaves each with its own."""
        if config.fp16.enabled or config.bf16.enabled:
            self.dtype = torch.float16 if config.fp16.enabled else torch.bfloat16
        self._buffer_dtype = named_dtype(config.data_types.buffer_dtype)
        wanted = config.data_types.keep_in_fp32_modules
        patterns = self._own_patterns(model) if wanted == "auto" else list(map(_regex, wanted))
        self._kept = re.compile("|".join(patterns)) if patterns else None
        self._fixed: dict[Tensor, torch.dtype] = {}
        """The dtypes that a quantized layer dictates: of its weight's parts, and of its bias."""
        for layer, _, weight, adapter in adapted_weights(model):
            self._fixed.update((part, part.dtype) for _, part in plain_tensors(weight))
            if (dtype := adapter.bias_dtype(layer)) is not None and layer.bias is not None:
                self._fixed[cast(Tensor, layer.bias)] = dtype

    def of_parameter(self, name: str, param: Tensor) -> torch.dtype:
        if param in self._fixed:
            return self._fixed[param]
        return self._choose(name, param.dtype, self.dtype)

    def of_buffer(self, name: str, buffer: Tensor) -> torch.dtype:
        return self._choose(name, buffer.dtype, self._buffer_dtype)

    def _choose(self, name: str, now: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
        # Integers and 8-bit floats are quantized or packed weights, which a cast would ruin.
        if wanted is None or not now.is_floating_point or now.itemsize < 2:
            return now
        return torch.float32 if self._kept and self._kept.search(name) else wanted

    def _own_patterns(self, model: nn.Module) -> list[str]:
        """Collect the names that Transformers models, anywhere in the tree, ask to keep in fp32."""
        lists = ["_keep_in_fp32_modules_strict"]
        if self.dtype == torch.float16:
            lists.append("_keep_in_fp32_modules")
        return [
            f"^{re.escape(path)}.*{_regex(pattern)}"
            for path, module in model.named_modules()
            for attribute in lists
            for pattern in getattr(module, attribute, None) or ()
        ]


def _regex(pattern: str) -> str:
    return ".*".join(map(re.escape, pattern.split("*")))

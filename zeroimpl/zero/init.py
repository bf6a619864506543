"""`Init`: building a model that no single rank could hold.

This file has the arguments and the nesting of blocks. `construction.py` does the sharding.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from zeroimpl.config import Config, ConfigError, ConfigSource
from zeroimpl.config.load import examine
from zeroimpl.config.offload import OffloadParam
from zeroimpl.device.device import Device
from zeroimpl.engine.ranks import choose_ranks, connect
from zeroimpl.schedule.agreement import Facts, agree
from zeroimpl.zero.construction import PURPOSE, Cast, Construction, current
from zeroimpl.zero.from_config import wrap_initialiser
from zeroimpl.zero.generators import rank_0_generators
from zeroimpl.zero.init_runtime import InitRuntime, init_config
from zeroimpl.zero.pretrained import wrap_loader

_UNSUPPORTED: dict[str, bool | None] = {
    "mem_efficient_linear": True,
    "param_swapper": None,
    "tensor_overrides": None,
    "zero_param_parallel_group": None,
    "zero_quantized_nontrainable_weights": False,
    "zero_quantized_weights": False,
}
"""DeepSpeed's other arguments, each with its default, which is the only value accepted."""


class Init(ContextDecorator):
    """Shard parameters as their modules are built. Enter it on every rank.

    The result is the model that rank 0 would have built without the block. That includes one
    that Transformers' `from_pretrained` loads, and quantizes, inside it.

    Args:
        module: a model that exists already. It is sharded at once, with no `with` block.
        data_parallel_group: the ranks to shard over. None is those of an enclosing block, or all.
        remote_device: where the shards are kept: "cpu", "nvme", or "none" for the compute device.
            By default the config's `offload_param` says.
        pin_memory: whether shards in host memory are pinned. By default the config says.
        config_dict_or_path: the engine's config, for its 16-bit dtype, the names that it keeps in
            fp32, its `offload_param` and `aio` blocks, and its timeout.
        config: another name for `config_dict_or_path`.
        enabled: if false, the block does nothing.
        dtype: what floating-point parameters are cast to when the outermost block ends. It goes
            before the config's. With neither, they stay as they were built.
        mpu: names the data-parallel group, as for `ZeroEngine`.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        *,
        remote_device: str | torch.device | None = None,
        pin_memory: bool | None = None,
        config_dict_or_path: ConfigSource = None,
        config: ConfigSource = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **others: Any,
    ) -> None:
        self._group, self._remote_device, self._dtype = data_parallel_group, remote_device, dtype
        self._config = config if config_dict_or_path is None else config_dict_or_path
        self._enabled, self._pin_memory = enabled, pin_memory
        self._entered: list[AbstractContextManager[Any]] = []
        if not enabled:
            return
        with_sequences = others.pop("sequence_data_parallel_group", None)  # Megatron-DeepSpeed's
        _refuse_unsupported(others)
        if data_parallel_group and with_sequences:
            raise ValueError("Pass one of data_parallel_group and sequence_data_parallel_group.")
        self._group = data_parallel_group or with_sequences or choose_ranks(None, mpu=mpu).group
        if config is not None and config_dict_or_path is not None:
            raise ValueError("config and config_dict_or_path are one argument; pass one of them.")
        if dtype not in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(f"dtype must be a torch float of 16 bits or more, not {dtype!r}.")
        if module is not None:
            if not isinstance(module, nn.Module):
                raise TypeError(
                    f"module must be an nn.Module, not a {type(module).__name__}. To decorate a "
                    "function, write @Init() with parentheses."
                )
            with self._block() as construction:
                construction.take(module)
        elif _is_refused(self._config):
            # Raise now, on all ranks. Transformers switches off `nn.init` just before it enters
            # this block, and leaves it off for good if entering fails.
            with self._block():
                pass

    def __enter__(self) -> None:
        block: AbstractContextManager[Any] = self._block() if self._enabled else nullcontext()
        block.__enter__()
        self._entered.append(block)

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)

    @contextmanager
    def _block(self) -> Iterator[Construction]:
        """Join the enclosing block if it has the same ranks, or else begin a `Construction`."""
        outer, group = current.get(), self._group
        if outer is not None and group is None:
            group = outer.runtime.passes.control.group
        device, passes, config_of = connect(self._config, group)

        def check() -> tuple[tuple[Cast | None, Config], Facts]:
            config = config_of()
            cast, offload = self._cast(config), self._offload(config, device)
            kept = cast and cast.config.data_types.keep_in_fp32_modules
            dtype = cast and cast.dtype
            facts = {"dtype": dtype, "keep_in_fp32_modules": kept, "store": offload.device}
            settings = init_config(offload, config.aio)
            return (cast, settings), {name: str(fact) for name, fact in facts.items()}

        if outer is not None and outer.runtime.passes is passes:
            (cast, settings), _ = check()
            wanted = settings.zero_optimization.offload_param.device
            if wanted not in ("none", outer.runtime.offload.device):
                raise ValueError(
                    f'This Init asks for "{wanted}", but nested blocks share the store of the '
                    "outermost one. Give that block the same remote_device or config."
                )
            with outer.nested(cast):
                yield outer
            return
        cast, settings = agree(passes, PURPOSE, check)
        construction = Construction(InitRuntime(passes, device, settings), cast)
        with (
            rank_0_generators(passes.control, device),
            register_module_module_registration_hook(_notice_transformers),
            construction.running(),
        ):
            yield construction

    def _cast(self, config: Config) -> Cast | None:
        dtype = self._dtype
        if dtype is None and (config.fp16.enabled or config.bf16.enabled):
            dtype = torch.float16 if config.fp16.enabled else torch.bfloat16
        return None if dtype is None else Cast(dtype, config)

    def _offload(self, config: Config, device: Device) -> OffloadParam:
        offload, remote = config.zero_optimization.offload_param, self._remote_device
        changes: dict[str, Any] = {}
        if self._pin_memory is not None:
            changes["pin_memory"] = self._pin_memory
        if remote is not None:
            stores = dict.fromkeys(("none", device.where.type, str(device.where)), "none")
            stores |= {"cpu": "cpu", "nvme": "nvme"}
            if (name := str(getattr(remote, "value", remote))) not in stores:
                raise ValueError(f"remote_device must be one of {list(stores)}, not {remote!r}.")
            changes["device"] = stores[name]
        return offload.model_copy(update=changes)


def _notice_transformers(*_: Any) -> None:
    """Transformers imports its loader lazily, perhaps inside the block, but before it builds."""
    wrap_loader()
    wrap_initialiser()


def _is_refused(config: ConfigSource) -> bool:
    """Tell whether a config has errors."""
    try:
        return bool(examine(config)[1].problems)
    except ConfigError:
        return True


def _refuse_unsupported(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"Init has no argument {name!r}.")
        if value is not None and value != _UNSUPPORTED[name]:
            raise ValueError(f"zeroimpl does not have Init's {name}. Leave this argument out.")

"""`Extensions`: the parts of an engine that a user can replace, and their checks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from zeroimpl.config import Config
from zeroimpl.config.findings import Findings
from zeroimpl.distributed.codecs import Codec, Codecs, CustomCodec
from zeroimpl.sharding.plan import UnitPlan
from zeroimpl.storage.custom_store import Store

_CODEC_KEYS = {
    "weight_codec": "zero_quantized_weights",
    "gradient_codec": "zero_quantized_gradients",
}


@dataclass(frozen=True, kw_only=True)
class Extensions:
    """Replacements for the engine's own choices, for `ZeroEngine(..., extensions=)`.

    Pass the same ones on every rank.
    """

    plan: Callable[[nn.Module], Iterable[Iterable[str]]] | None = None
    """Returns groups of names of modules. Each becomes a unit, and the rest is planned as usual."""
    prefetch: Callable[[UnitPlan, Sequence[UnitPlan]], bool] | None = None
    """Given the unit in use and those that are needed next, returns whether to gather them all now.
    """
    weight_codec: Codec | None = None
    """Compresses weights in gathers, under `zero_quantized_weights`."""
    gradient_codec: Codec | None = None
    """Compresses gradients in reductions, under `zero_quantized_gradients`."""
    store: Callable[[str], Store] | None = None
    """Opens a store in place of a swap file, given the config's `nvme_path`."""

    def __post_init__(self) -> None:
        for name, value in given_in(self).items():
            if name in _CODEC_KEYS and not isinstance(value, Codec):
                raise TypeError(f"{name} must be an instance of a Codec subclass, not {value!r}.")
            if name not in _CODEC_KEYS and not callable(value):
                raise TypeError(f"{name} must be a function or a class, not {value!r}.")


def given_in(extensions: Extensions) -> dict[str, object]:
    """Return the extensions that are set, by name."""
    return {name: value for name, value in vars(extensions).items() if value is not None}


NONE = Extensions()


def check_extensions(extensions: Extensions, config: Config) -> None:
    """Refuse an extension that the config would leave unused."""
    if not isinstance(extensions, Extensions):
        raise TypeError(f"extensions must be a zeroimpl.extend.Extensions, not {extensions!r}.")
    zero, given, findings = config.zero_optimization, given_in(extensions), Findings()

    def require(holds: bool, name: str, key: str, remedy: str) -> None:
        if name in given and not holds:
            findings.refuse(f"zero_optimization.{key}", f"rules out the {name} extension; {remedy}")

    for name in ("prefetch", "weight_codec"):
        require(zero.stage == 3, name, "stage", "use stage 3")
    require(zero.overlap_comm, "prefetch", "overlap_comm", "set it to true")
    require(zero.prefetch_bucket_size is None, "prefetch", "prefetch_bucket_size", "remove it")
    for name, key in _CODEC_KEYS.items():
        require(getattr(zero, key), name, key, "set it to true")
    devices = zero.offload_optimizer.device, zero.offload_param.device if zero.stage == 3 else None
    require("nvme" in devices, "store", "offload_optimizer.device", 'set it to "nvme"')
    findings.report()


def codecs_of(extensions: Extensions, device: torch.device) -> Codecs:
    codecs = {"weights": extensions.weight_codec, "gradients": extensions.gradient_codec}
    return Codecs(**{what: CustomCodec(c, device) for what, c in codecs.items() if c is not None})

"""zeroimpl: ZeRO sharded training for any PyTorch module.

Each name is imported at its first use, so that the command and the config need no torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = [
    "CheckpointError",
    "ConfigError",
    "ConfigWarning",
    "FusedAdam",
    "FusedLion",
    "Lamb",
    "MuonWithAuxAdam",
    "OffloadError",
    "OffloadStateTypeEnum",
    "OneBitAdam",
    "OneBitLamb",
    "OutOfStepError",
    "PeerError",
    "RepeatingLoader",
    "ZeroEngine",
    "ZeroOneAdam",
    "add_config_arguments",
    "checkpoint",
    "checkpointing",
    "compat",
    "estimate_zero2_model_states_mem_needs",
    "estimate_zero2_model_states_mem_needs_all_cold",
    "estimate_zero2_model_states_mem_needs_all_live",
    "estimate_zero3_model_states_mem_needs",
    "estimate_zero3_model_states_mem_needs_all_cold",
    "estimate_zero3_model_states_mem_needs_all_live",
    "extend",
    "forecast",
    "initialize",
    "linear",
    "mark_for_muon",
    "moe",
    "sequence",
    "testing",
    "tiling",
    "utils",
    "zero",
]

_HOMES = {
    "CheckpointError": "checkpoint.contents",
    "ConfigError": "config",
    "ConfigWarning": "config",
    "FusedAdam": "optim.optimizers.fused",
    "FusedLion": "optim.optimizers.fused",
    "Lamb": "optim.optimizers.lamb",
    "MuonWithAuxAdam": "optim.optimizers.muon",
    "mark_for_muon": "optim.optimizers.muon",
    "OneBitAdam": "optim.onebit",
    "OneBitLamb": "optim.onebit",
    "ZeroOneAdam": "optim.onebit",
    "OffloadError": "storage.stores",
    "OffloadStateTypeEnum": "sharding.offloading",
    "OutOfStepError": "schedule.schedule",
    "PeerError": "distributed.control_group",
    "RepeatingLoader": "compat.initialize",
    "ZeroEngine": "engine.engine",
    "add_config_arguments": "compat.initialize",
    "forecast": "engine.forecast",
    "initialize": "compat.initialize",
    **{name: "compat.estimators" for name in __all__ if name.startswith("estimate_")},
}

if TYPE_CHECKING:
    from zeroimpl import (
        checkpoint,
        checkpointing,
        compat,
        extend,
        linear,
        moe,
        sequence,
        testing,
        tiling,
        utils,
        zero,
    )
    from zeroimpl.checkpoint.contents import CheckpointError
    from zeroimpl.compat.estimators import (
        estimate_zero2_model_states_mem_needs,
        estimate_zero2_model_states_mem_needs_all_cold,
        estimate_zero2_model_states_mem_needs_all_live,
        estimate_zero3_model_states_mem_needs,
        estimate_zero3_model_states_mem_needs_all_cold,
        estimate_zero3_model_states_mem_needs_all_live,
    )
    from zeroimpl.compat.initialize import RepeatingLoader, add_config_arguments, initialize
    from zeroimpl.config import ConfigError, ConfigWarning
    from zeroimpl.distributed.control_group import PeerError
    from zeroimpl.engine.engine import ZeroEngine
    from zeroimpl.engine.forecast import forecast
    from zeroimpl.optim.onebit import OneBitAdam, OneBitLamb, ZeroOneAdam
    from zeroimpl.optim.optimizers.fused import FusedAdam, FusedLion
    from zeroimpl.optim.optimizers.lamb import Lamb
    from zeroimpl.optim.optimizers.muon import MuonWithAuxAdam, mark_for_muon
    from zeroimpl.schedule.schedule import OutOfStepError
    from zeroimpl.sharding.offloading import OffloadStateTypeEnum
    from zeroimpl.storage.stores import OffloadError

    __version__: str
else:  # hidden from type checkers, which would take any misspelt name for a lazy one

    def __getattr__(name: str) -> object:
        if name == "__version__":
            value = import_module("importlib.metadata").version(__name__)
        elif name in _HOMES:
            value = getattr(_load(_HOMES[name]), name)
        elif name.isidentifier() and name[0] != "_" and find_spec(f"{__name__}.{name}"):
            value = _load(name)
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value


def _load(module: str) -> object:
    try:
        return import_module(f"{__name__}.{module}")
    except ImportError as error:
        if "cannot import name '_native'" not in str(error):
            raise
        raise ImportError(
            f"zeroimpl was imported from {__path__[0]}, which has no native modules for this "
            "Python. If that is a clone, run `pip install -e .` there, or run the script from "
            "another folder so that it finds the installed package."
        ) from error


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__", *(name for name in globals() if name[:2] == "__")})

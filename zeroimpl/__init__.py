"""zeroimpl: ZeRO sharded training for any PyTorch module."""

from importlib.metadata import version

from zeroimpl import checkpointing, utils, zero
from zeroimpl.comm.link import PeerError
from zeroimpl.compat.initialize import RepeatingLoader, add_config_arguments, initialize
from zeroimpl.config import ConfigError, ConfigWarning
from zeroimpl.engine.engine import ZeroEngine
from zeroimpl.engine.offloading import OffloadStateTypeEnum
from zeroimpl.optim.fused_adam import FusedAdam
from zeroimpl.runtime.schedule import OutOfStepError
from zeroimpl.storage.stores import OffloadError

__version__ = version("zeroimpl")

__all__ = [
    "ConfigError",
    "ConfigWarning",
    "FusedAdam",
    "OffloadError",
    "OffloadStateTypeEnum",
    "OutOfStepError",
    "PeerError",
    "RepeatingLoader",
    "ZeroEngine",
    "add_config_arguments",
    "checkpointing",
    "initialize",
    "utils",
    "zero",
]

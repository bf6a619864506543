"""For testing a change to sharding: real rank processes, and plain PyTorch to compare with."""

from zeroimpl.device.choice import share_gpus
from zeroimpl.testing.oracle import Plain, Twins, assert_close
from zeroimpl.testing.ranks import RankError, Ranks, run

__all__ = ["Plain", "RankError", "Ranks", "Twins", "assert_close", "run", "share_gpus"]

"""Working with sharded parameters outside a training step."""

from zeroimpl.zero.gathered import GatheredParameters

__all__ = ["GatheredParameters"]

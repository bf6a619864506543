"""Working with sharded parameters outside a training step."""

from zeroimpl.zero.gathered import GatheredParameters
from zeroimpl.zero.init import Init
from zeroimpl.zero.load import load_safetensors

__all__ = ["GatheredParameters", "Init", "load_safetensors"]

"""Working with sharded parameters outside a training step."""

from zeroimpl.zero.gathered import GatheredParameters
from zeroimpl.zero.init import Init
from zeroimpl.zero.load import load_safetensors
from zeroimpl.zero.tiled_linear import TiledLinear, TiledLinearReturnBias

__all__ = ["GatheredParameters", "Init", "TiledLinear", "TiledLinearReturnBias", "load_safetensors"]

"""Deciding what an engine with sequence groups does to its model."""

from torch import nn

from zeroimpl.config import ConfigError
from zeroimpl.distributed.mesh import Mesh
from zeroimpl.parallel.sequence.decoder import SlicedDecoder
from zeroimpl.parallel.sequence.finding import find_decoders


def split_sequences(model: nn.Module, mesh: Mesh) -> list[SlicedDecoder]:
    """Return the decoders that the engine slices, or raise a `ConfigError`."""
    if mesh.sequence_size == 1 or mesh.script_slices:
        return []
    if not (decoders := find_decoders(model)):
        raise ConfigError(
            "sequence_parallel_size: the engine can slice only a Transformers model whose "
            f"attention uses its interface for attention functions, and {type(model).__name__} "
            "has none. Wrap the attention of another model in DistributedAttention, and slice its "
            "batches in the script; see docs/guides/long-context.md"
        )
    return [SlicedDecoder(model, decoder) for decoder in decoders]

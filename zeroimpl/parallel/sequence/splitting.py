"""Deciding what an engine with sequence groups does to its model."""

from torch import nn

from zeroimpl.config import ConfigError
from zeroimpl.config.findings import Findings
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
    mixers = [mixer for decoder in decoders for each in decoder.mixers.values() for mixer in each]
    if whole := [mixer for mixer in mixers if not mixer.is_split]:
        note = (
            f"sequence_parallel_size: each rank runs {len(whole)} modules on all tokens, such as "
            f"{whole[0].path} ({type(whole[0].module).__name__}), since they are not plain "
            "attention; with activation checkpointing, only one holds its activations at a time"
        )
        Findings(warnings=[note]).report()
    return [SlicedDecoder(model, decoder) for decoder in decoders]

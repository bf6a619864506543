"""Deciding what an engine with sequence groups does to its model."""

from dataclasses import replace

from torch import nn

from zeroimpl.config import Config, ConfigError
from zeroimpl.config.findings import Findings
from zeroimpl.distributed.mesh import SHARD, Mesh
from zeroimpl.parallel.sequence.decoder import SlicedDecoder
from zeroimpl.parallel.sequence.finding import find_decoders, refuse
from zeroimpl.parallel.ulysses.attention import has_distributed_attention
from zeroimpl.parallel.ulysses.hugging_face import registered_group


def with_slicing_script(
    given: Mesh | None, model: nn.Module, config: Config, ranks: int
) -> Mesh | None:
    """Give the user's mesh the config's sequence groups, if it is the script that slices.

    DeepSpeed needs `data_parallel_size` too. Its scripts may then take the group from the engine,
    so their model has no `DistributedAttention` yet.
    """
    size = config.sequence_parallel_size
    if size == 1 or (given is not None and given.sequence_groups):
        return given
    is_wrapped = has_distributed_attention(model) or registered_group() is not None
    may_wrap_later = config.data_parallel_size is not None
    if not (is_wrapped or (may_wrap_later and not find_decoders(model))):
        return given
    everyone = tuple(range(ranks))
    groups = tuple(everyone[n * size :][:size] for n in range(config.data_size(ranks)))
    mesh = given or Mesh(everyone, (SHARD,), (ranks,))
    return replace(mesh, sequence_groups=groups, script_slices=True)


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
    _check_adapters(model)
    for path, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise ConfigError(
                f"sequence_parallel_size: {path} is a SyncBatchNorm, which would count a batch "
                "once for each rank of its sequence group; use a BatchNorm, or remove this key"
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


def _check_adapters(model: nn.Module) -> None:
    """Refuse those methods of PEFT that keep a cache, or that count the tokens inside a layer."""
    for path, module in model.named_modules():
        for config in getattr(module, "peft_config", {}).values():
            if config.peft_type == "PREFIX_TUNING":
                refuse(path, module, "prefix tuning runs it with a cache, which has all tokens")
            if config.peft_type == "XLORA" or getattr(config, "alora_invocation_tokens", None):
                refuse(path, module, "its adapters depend on each token's place in the sequence")

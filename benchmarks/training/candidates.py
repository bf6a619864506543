"""The settings that each library may race with. `race --search` times them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.training import contestants
from benchmarks.training.contestants import DEEPSPEED_TUNED, Contestant, Step, blocks_of
from benchmarks.training.workloads import VARIATIONS, Workload

EVERYTHING = 10**9  # elements; more than any of these models has
LIBRARIES = {"zeroimpl": "zeroimpl", "deepspeed": "DeepSpeed", "fsdp2": "FSDP2"}


@dataclass(frozen=True)
class Candidate(Contestant):
    """A contestant with its settings in words, and a test for the workloads that it suits."""

    settings: str = ""
    suits: Callable[[Workload], bool] = lambda _: True


def zeroimpl_keeping(model: nn.Module, workload: Workload, **zero: int) -> Step:
    no_sync = workload.accumulation > 1
    return contestants.with_zeroimpl(model, workload, stage=3, zero=zero, no_sync=no_sync)


def deepspeed(
    model: nn.Module,
    workload: Workload,
    leaves: bool = False,
    release: bool = False,
    coalesce: bool = False,
    reentrant: bool = True,
    **zero: Any,
) -> Step:
    """DeepSpeed's stage 3, with `zero` added to its `zero_optimization`.

    `leaves` makes each block a leaf module, which is gathered whole; by default only Mixtral's
    experts are. `release` makes it free weights after use, and `coalesce` reduce once a step.
    """
    block = blocks_of(model, workload)[0]
    if workload.checkpointing and reentrant:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    if leaves:
        zero["leaf_module"] = {"classes": [type(block).__name__]}
    if release:
        sizes = [parameter.numel() for parameter in model.parameters()]
        ahead = max(sum(sizes) // 16, sum(parameter.numel() for parameter in block.parameters()))
        # Each submodule prefetches another bucket, so only the limit on live parameters stops it.
        zero = {
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 10_000,
            "stage3_max_live_parameters": 3 * ahead + max(sizes),
        } | zero
        zero["stage3_prefetch_bucket_size"] = ahead
    if not coalesce:
        return contestants.with_deepspeed(model, workload, **zero)
    engine = contestants.with_deepspeed(model, replace(workload, accumulation=1), **zero).engine
    return partial(_coalesced_step, engine, workload)


def _coalesced_step(engine: Any, workload: Workload, batch: torch.Tensor) -> torch.Tensor:
    losses = []
    with engine.coalesce_grad_reduction():
        for micro_batch in batch.chunk(workload.accumulation):
            loss = workload.loss(engine, micro_batch)
            engine.backward(loss / workload.accumulation)
            losses.append(loss.detach())
    engine.step()
    return torch.stack(losses).mean()


def fsdp2(
    model: Any,
    workload: Workload,
    keep: bool = False,
    groups: int | None = None,
    ahead: int = 0,
    reduce_dtype: torch.dtype | None = None,
) -> Step:
    """FSDP2, which reduces only in a step's last micro-batch.

    `keep` holds the weights until the last backward, `groups` shards the blocks in so many groups,
    and `ahead` is the number of blocks to prefetch.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy

    blocks: list[Any] = blocks_of(model, workload)
    options: dict[str, Any] = {"reshard_after_forward": False} if keep else {}
    if reduce_dtype:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    together = max(len(blocks) // groups, 1) if groups else 1
    contestants.shard_with_fsdp2(model, workload, together=together, **options)
    for index, block in enumerate(blocks if ahead else []):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 1 + ahead])
        block.set_modules_to_backward_prefetch(blocks[max(index - ahead, 0) : index][::-1])

    @contextmanager
    def no_sync() -> Iterator[None]:
        model.set_requires_gradient_sync(False)
        model.set_reshard_after_backward(not keep)
        yield
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(True)

    return contestants.pytorch_step(model, workload, no_sync=no_sync)


def _headline(workload: Workload) -> bool:
    """In a variation only the fastest candidate races, and one that gathers twice never is that."""
    return workload not in VARIATIONS.values() and not workload.split_tokens


def _lora(workload: Workload) -> bool:
    """With LoRA, DeepSpeed's backward fails if the blocks are leaf modules."""
    return "peft" in workload.packages


def _deep(workload: Workload) -> bool:
    return workload.max_gathered < 0.5


_TUNED = partial(deepspeed, **DEEPSPEED_TUNED)
_LEAVES = partial(_TUNED, leaves=True)
_PERSISTENT = partial(_LEAVES, stage3_param_persistence_threshold=EVERYTHING)

_AUTOEP = partial(contestants.with_deepspeed, autoep={}, **DEEPSPEED_TUNED)
_AUTOEP_0 = partial(_AUTOEP, stage=0)
_TORCH_ADAM = {"torch_adam": True, "fused": True}

# DeepSpeed's only candidates on a workload whose experts are to be split.
_AUTOEP_TABLE: dict[str, tuple[Any, ...]] = {
    "autoep-0": ("AutoEP at stage 0", _AUTOEP_0),
    "autoep-0-torch": ("autoep-0, with torch's fused AdamW", partial(_AUTOEP_0, adam=_TORCH_ADAM)),
    "autoep-0-fused": (
        "autoep-0, with a fused `gate_up_impl`",
        partial(_AUTOEP_0, autoep={"gate_up_impl": "fused"}),
    ),
    "autoep-0-loop": (
        "autoep-0, without `use_grouped_mm`",
        partial(_AUTOEP_0, autoep={"use_grouped_mm": False}),
    ),
    "autoep-1": ("AutoEP at stage 1, tuned", partial(_AUTOEP, stage=1)),
    "autoep-2": ("AutoEP at stage 2, tuned", partial(_AUTOEP, stage=2)),
    "autoep-2-cpu-adam": (
        "autoep-2, and `DeepSpeedCPUAdam` by `offload_optimizer`",
        partial(_AUTOEP, stage=2, offload_optimizer={"device": "cpu"}),
    ),
    "autoep-3": (
        "AutoEP at stage 3, tuned, and a persistence threshold of 1e9",
        partial(_AUTOEP, stage3_param_persistence_threshold=EVERYTHING),
    ),
}

# Library -> name -> the settings in words, how to prepare, and perhaps which workloads it suits.
_TABLE: dict[str, dict[str, tuple[Any, ...]]] = {
    "zeroimpl": {
        "reuse": (
            "`max_reuse_distance` 1e9, and `no_sync` inside accumulation",
            partial(zeroimpl_keeping, max_reuse_distance=EVERYTHING),
        ),
        "persistent": (
            "`param_persistence_threshold` 1e9, and `no_sync` inside accumulation",
            partial(zeroimpl_keeping, param_persistence_threshold=EVERYTHING),
        ),
    },
    "deepspeed": {
        "default": ("its defaults; checkpointing is reentrant, here and below", deepspeed),
        "tuned": ("buckets of 7e6, `sub_group_size` 4e6, no `overlap_comm`", _TUNED),
        "leaves": ("tuned, and each block is a leaf module", _LEAVES),
        "persistent": ("leaves, and a persistence threshold of 1e9", _PERSISTENT),
        "cpu-adam": (
            "persistent, and `DeepSpeedCPUAdam` by `offload_optimizer`",
            partial(_PERSISTENT, offload_optimizer={"device": "cpu"}),
        ),
        "torch-adam": (
            "persistent, with torch's fused AdamW",
            partial(_PERSISTENT, adam=_TORCH_ADAM),
            lambda workload: workload.split_tokens,
        ),
        "released": (
            "tuned, no reuse distance, a persistence threshold of 1e4, a prefetch of a block or "
            "a sixteenth of the model, and three such live",
            partial(_TUNED, release=True),
            _headline,
        ),
        "released-leaves": (
            "released, and each block is a leaf module",
            partial(_LEAVES, release=True),
            _headline,
        ),
        "coalesced": (
            "persistent, and `coalesce_grad_reduction` around the micro-batches",
            partial(_PERSISTENT, coalesce=True),
            lambda workload: workload.accumulation > 1,
        ),
        "persistent-modules": (
            "tuned, and a persistence threshold of 1e9, with no leaf modules",
            partial(_PERSISTENT, leaves=False),
            _lora,
        ),
        "cpu-adam-modules": (
            "cpu-adam, with no leaf modules",
            partial(_PERSISTENT, leaves=False, offload_optimizer={"device": "cpu"}),
            _lora,
        ),
        "non-reentrant": (
            "persistent, with the others' non-reentrant checkpointing",
            partial(_PERSISTENT, reentrant=False),
            lambda workload: workload.checkpointing,
        ),
    },
    "fsdp2": {
        "default": (
            "`fully_shard` on each block and the root, fused AdamW, no gradient sync inside "
            "accumulation, and in bf16 its mixed-precision policy",
            fsdp2,
        ),
        "prefetch": (
            "explicit prefetch of two blocks each way",
            partial(fsdp2, ahead=2),
            _headline,
        ),
        "grouped": ("the blocks are sharded in 12 groups", partial(fsdp2, groups=12), _deep),
        "kept": (
            "no resharding after forward, nor after backward inside accumulation",
            partial(fsdp2, keep=True),
        ),
        "kept-prefetch": (
            "kept, with explicit prefetch of two blocks",
            partial(fsdp2, keep=True, ahead=2),
        ),
        "kept-grouped": ("kept, in 12 groups", partial(fsdp2, keep=True, groups=12), _deep),
        "kept-fp32": (
            "kept, and gradients are reduced in fp32",
            partial(fsdp2, keep=True, reduce_dtype=torch.float32),
            lambda workload: workload.bf16,
        ),
    },
}


def _candidate(
    library: str, name: str, settings: str, prepare: Any, suits: Any = lambda _: True
) -> Candidate:
    package = "torch" if library == "fsdp2" else library
    title = f"{LIBRARIES[library]}, {name}"
    return Candidate(title, prepare, package, settings=settings, suits=suits)


CANDIDATES = {
    f"{library}/{name}": _candidate(library, name, *entry)
    for library, entries in [*_TABLE.items(), ("deepspeed", _AUTOEP_TABLE)]
    for name, entry in entries.items()
}


def candidates_of(library: str, workload: Workload) -> list[str]:
    splits = workload.split_experts and library == "deepspeed"
    names = (f"{library}/{name}" for name in (_AUTOEP_TABLE if splits else _TABLE[library]))
    return [name for name in names if CANDIDATES[name].suits(workload)]

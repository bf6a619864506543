"""The settings that race on two nodes, and the models that they train."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.training import workloads
from benchmarks.training.workloads import Workload, gpt2

WARMUP = 3  # steps; they learn the prefetch order, and cover 1-bit Adam's own warm-up

WORKLOADS = {
    "gpt2-15m": Workload(
        "GPT-2 15M",
        partial(gpt2, n_layer=6, n_embd=384, n_head=6, n_positions=128),
        "transformer.h",
        vocabulary=11264,
        tokens=128,
    ),
    "tiny": workloads.WORKLOADS["tiny"],
}


@dataclass(frozen=True)
class Options:
    """The command's options that the ranks need."""

    workload: str
    only: list[str]
    rounds: int
    steps: int
    accumulation: int
    bf16: bool


@dataclass(frozen=True)
class Setting:
    title: str
    zero: dict[str, Any]
    exact: bool = True  # whether it must reach the losses of plain stage 3
    one_bit: bool = False

    def config(self, workload: Workload, accumulation: int) -> dict[str, Any]:
        optimizer = {"type": "AdamW", "params": workload.adamw}
        if self.one_bit:
            params = workload.adamw | {"freeze_step": WARMUP - 1}
            optimizer = {"type": "OneBitAdam", "params": params}
        return {
            "train_micro_batch_size_per_gpu": workload.sequences,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": workload.clipping,
            "bf16": {"enabled": workload.bf16},
            "optimizer": optimizer,
            "zero_optimization": {"stage": 3} | self.zero,
        }


_HYBRID = {"mics_shard_size": 2}
_SECONDARY = {"zero_hpz_partition_size": 2}
_GRADIENTS = {"zero_quantized_gradients": True}

SETTINGS = {
    "plain": Setting("Stage 3", {}),
    "hierarchical": Setting("Stage 3, hierarchical", {"mics_hierarchical_params_gather": True}),
    "hybrid": Setting("Stage 3, hybrid", _HYBRID),
    "secondary": Setting("Stage 3, secondary shard", _SECONDARY),
    "zero++": Setting(
        "Stage 3, ZeRO++", _SECONDARY | _GRADIENTS | {"zero_quantized_weights": True}, exact=False
    ),
    "hybrid-quantized": Setting(
        "Stage 3, hybrid, quantized gradients", _HYBRID | _GRADIENTS, exact=False
    ),
    "stage-0": Setting("Stage 0", {"stage": 0}),
    "1-bit": Setting("Stage 0, 1-bit Adam", {"stage": 0}, exact=False, one_bit=True),
}

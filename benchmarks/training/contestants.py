"""The contestants. Each turns a model into a function that takes one training step.

A library is imported only where it is used, so that no contestant's memory includes a rival's.
`candidates.py` has further settings, for the search.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.harness.launch import run_swap_directory
from benchmarks.training import ulysses
from benchmarks.training.workloads import Workload

Step = Callable[[torch.Tensor], torch.Tensor]  # batch -> this rank's loss
Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Contestant:
    """A library with its settings. `prepare` runs on each rank."""

    title: str
    prepare: Callable[[nn.Module, Workload], Step]
    package: str = "torch"  # what must be installed
    trains: bool = True  # False exempts it from the comparison of losses
    operator: str | None = None  # the builder of what DeepSpeed compiles for it on first use
    releases: bool = False  # its run fails if it holds more than the workload's `max_gathered`
    baseline: str = "zeroimpl"  # the contestant with the same offload, which ratios are against


def library_of(name: str) -> str:
    """A contestant's name begins with its library, as "fsdp2-gpu" and "deepspeed/tuned" do."""
    return name.partition("/")[0].partition("-")[0]


def engine_config(workload: Workload, **zero: Any) -> dict[str, Any]:
    """The config that zeroimpl and DeepSpeed both read."""
    return {
        "train_micro_batch_size_per_gpu": workload.sequences,
        "gradient_accumulation_steps": workload.accumulation,
        "bf16": {"enabled": workload.bf16},
        "gradient_clipping": workload.clipping,
        "optimizer": {"type": "AdamW", "params": workload.adamw},
        "zero_optimization": zero,
    } | ({"sequence_parallel_size": dist.get_world_size()} if workload.split_tokens else {})


def expert_parallel(**keys: Any) -> dict[str, Any]:
    """The config's block that splits the experts across all ranks, for both engines."""
    return {"expert_parallel": {"enabled": True, "autoep_size": dist.get_world_size(), **keys}}


@dataclass(frozen=True)
class EngineStep:
    """A step of zeroimpl or DeepSpeed. All micro-batches but the last run in `no_sync`."""

    engine: Any
    workload: Workload
    no_sync: Context = nullcontext

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        losses = []
        for micro_batch, context in micro_batches(batch, self.workload, self.no_sync):
            with context():
                loss = self.workload.loss(self.engine, micro_batch)
                self.engine.backward(loss)
            self.engine.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()


def micro_batches(
    batch: torch.Tensor, workload: Workload, no_sync: Context
) -> list[tuple[torch.Tensor, Context]]:
    *others, last = batch.chunk(workload.accumulation)
    return [*((micro_batch, no_sync) for micro_batch in others), (last, nullcontext)]


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def blocks_of(model: nn.Module, workload: Workload) -> list[nn.Module]:
    return list(model.get_submodule(workload.blocks).children())


def device_of(model: nn.Module) -> str:
    return next(model.parameters()).device.type


def pytorch_step(
    model: nn.Module, workload: Workload, autocast: bool = False, no_sync: Context = nullcontext
) -> Step:
    parameters = trainable(model)
    optimizer = torch.optim.AdamW(parameters, **workload.adamw, fused=True)

    def step(batch: torch.Tensor) -> torch.Tensor:
        losses = []
        for micro_batch, context in micro_batches(batch, workload, no_sync):
            with context():
                with torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
                    loss = workload.loss(model, micro_batch)
                (loss / workload.accumulation).backward()
            losses.append(loss.detach())
        nn.utils.clip_grad_norm_(parameters, workload.clipping)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean()

    return step


def offload_blocks(store: str | None, **more: dict[str, Any]) -> dict[str, Any]:
    """Weights and optimizer state both go to `store`. `more` has further keys for each block."""
    if store is None:
        return {}
    optimizer = {"device": store, "nvme_path": run_swap_directory()}
    blocks = {"offload_optimizer": optimizer, "offload_param": optimizer | {"max_in_cpu": 0}}
    return {name: block | more.get(name, {}) for name, block in blocks.items()}


def with_zeroimpl(
    model: nn.Module,
    workload: Workload,
    stage: int,
    store: str | None = None,
    zero: Any = None,
    no_sync: bool = False,
    split: bool = False,
    **options: Any,
) -> EngineStep:
    import zeroimpl

    config = engine_config(workload, stage=stage, **offload_blocks(store), **zero or {})
    config |= expert_parallel() if split else {}
    engine = zeroimpl.ZeroEngine(model, config | {"zeroimpl": options})
    return EngineStep(engine, workload, engine.no_sync if no_sync else nullcontext)


def with_deepspeed(
    model: nn.Module,
    workload: Workload,
    store: str | None = None,
    aio: Any = None,
    adam: Any = None,
    stage: int = 3,
    autoep: Any = None,
    **zero: Any,
) -> Any:
    import deepspeed

    # Without this call DeepSpeed can take a gloo world for a single rank.
    deepspeed.init_distributed(dist.get_backend())
    config = engine_config(workload, stage=stage, **zero | offload_blocks(store, **zero))
    config["aio"] = aio or {}
    config |= {} if autoep is None else expert_parallel(preset_model="mixtral", **autoep)
    config["optimizer"]["params"] |= adam or {}
    mpu = ulysses.split_attention(model, workload) if workload.split_tokens else None
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=trainable(model), config=config, mpu=mpu
    )
    if engine.seq_dp_world_size != dist.get_world_size():
        raise RuntimeError(
            f"DeepSpeed shards over {engine.seq_dp_world_size} of {dist.get_world_size()} ranks"
        )
    return partial(ulysses.step, engine, mpu) if mpu else EngineStep(engine, workload)


def shard_with_fsdp2(
    model: nn.Module, workload: Workload, offload: bool = False, together: int = 1, **options: Any
) -> None:
    """Shard the blocks in groups of `together`, and the remaining parameters with the root."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    device, group = device_of(model), dist.group.WORLD
    if workload.bf16:
        options.setdefault("mp_policy", MixedPrecisionPolicy(torch.bfloat16))
    if offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device == "cuda")
        if dist.get_backend() == "nccl":  # clipping reduces a norm that lies on the host
            group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    mesh = DeviceMesh.from_group(group, device)
    blocks = blocks_of(model, workload)
    for start in range(0, len(blocks), together):
        fully_shard(blocks[start : start + together], mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)


def with_fsdp2(model: nn.Module, workload: Workload, **options: Any) -> Step:
    shard_with_fsdp2(model, workload, **options)
    return pytorch_step(model, workload)


def replicated(model: nn.Module) -> nn.Module:
    if dist.get_world_size() == 1:
        return model
    return nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False
    )


def with_ddp(model: nn.Module, workload: Workload) -> Step:
    replica = replicated(model)
    return pytorch_step(replica, workload, workload.bf16, getattr(replica, "no_sync", nullcontext))


def with_masters(model: nn.Module, workload: Workload) -> Step:
    """Plain PyTorch with the engines' arithmetic: bf16 weights, and fp32 masters for the update."""
    weights = list(model.parameters())
    masters = [weight.detach() for weight in weights]
    for weight, master in zip(weights, masters, strict=True):
        weight.data, master.grad = master.bfloat16(), torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, **workload.adamw, fused=True)
    replica = replicated(model)

    def step(batch: torch.Tensor) -> torch.Tensor:
        loss = workload.loss(replica, batch)
        loss.backward()
        with torch.no_grad():
            torch._foreach_copy_([m.grad for m in masters], [w.grad for w in weights])
            nn.utils.clip_grad_norm_(masters, workload.clipping)
            optimizer.step()
            torch._foreach_copy_(weights, masters)
        model.zero_grad()
        return loss

    return step


def compute_only(model: nn.Module, workload: Workload) -> Step:
    """Forward and backward with no communication and no optimizer: a lower bound for the others."""

    def step(batch: torch.Tensor) -> torch.Tensor:
        for micro_batch in batch.chunk(workload.accumulation):
            loss = workload.loss(model, micro_batch)
            loss.backward()
        model.zero_grad()
        return loss

    return step


# DeepSpeed's default sizes suit GPUs. On CPU ranks every large temporary page-faults, so buckets
# of about one GPT-2 block are both faster and smaller. With no streams, overlap_comm gains nothing.
DEEPSPEED_TUNED: dict[str, Any] = {
    "reduce_bucket_size": 7_000_000,
    "stage3_prefetch_bucket_size": 7_000_000,
    "sub_group_size": 4_000_000,
    "overlap_comm": False,
}

# DeepSpeed's NVMe buffers must fit the largest shard, which is the embedding's. It runs out of them
# if weights stay gathered for reuse.
DEEPSPEED_NVME: dict[str, Any] = {
    "offload_param": {"buffer_size": 19_400_000, "buffer_count": 12},
    "stage3_max_reuse_distance": 0,
    "sub_group_size": 19_000_000,
    "aio": {"block_size": 2**23, "queue_depth": 32, "intra_op_parallelism": 2},
}

# On a GPU, both peers spend memory on speed: they keep the weights from forward to backward.
# Buckets of one or two blocks let reductions and copies overlap with the rest of backward.
DEEPSPEED_GPU: dict[str, Any] = {
    "overlap_comm": True,
    "reduce_bucket_size": 100_000_000,
    "stage3_prefetch_bucket_size": 200_000_000,
    "stage3_max_live_parameters": 10**10,
    "stage3_max_reuse_distance": 10**10,
}
DEEPSPEED_GPU_HOST = DEEPSPEED_GPU | {
    "store": "cpu",
    "offload_optimizer": {"pin_memory": True},
    "offload_param": {"pin_memory": True},
}

_on_host = partial(Contestant, baseline="zeroimpl-host")
_on_nvme = partial(Contestant, baseline="zeroimpl-nvme")

CONTESTANTS = {
    "zeroimpl": Contestant(
        "zeroimpl stage 3", partial(with_zeroimpl, stage=3), "zeroimpl", releases=True
    ),
    "zeroimpl-stock": Contestant(
        "zeroimpl stage 3, stock collectives",
        partial(with_zeroimpl, stage=3, collectives="stock"),
        "zeroimpl",
        releases=True,
    ),
    "zeroimpl-sockets": Contestant(
        "zeroimpl stage 3, sockets",
        partial(with_zeroimpl, stage=3, collectives="sockets"),
        "zeroimpl",
        releases=True,
    ),
    "zeroimpl-2": Contestant("zeroimpl stage 2", partial(with_zeroimpl, stage=2), "zeroimpl"),
    "zeroimpl-1": Contestant("zeroimpl stage 1", partial(with_zeroimpl, stage=1), "zeroimpl"),
    "zeroimpl-experts": Contestant(
        "zeroimpl stage 3, expert parallel", partial(with_zeroimpl, stage=3, split=True), "zeroimpl"
    ),
    "zeroimpl-experts-stock": Contestant(
        "zeroimpl stage 3, expert parallel, stock collectives",
        partial(with_zeroimpl, stage=3, split=True, collectives="stock"),
        "zeroimpl",
    ),
    "ddp": Contestant("DDP", with_ddp),
    "ddp-masters": Contestant("DDP, bf16 and masters", with_masters),
    "compute": Contestant("Forward + backward alone", compute_only, trains=False),
    "zeroimpl-host": _on_host(
        "zeroimpl, host offload", partial(with_zeroimpl, stage=3, store="cpu"), "zeroimpl"
    ),
    "deepspeed-host": _on_host(
        "DeepSpeed, host offload, tuned",
        partial(with_deepspeed, store="cpu", **DEEPSPEED_TUNED),
        "deepspeed",
    ),
    "zeroimpl-nvme": _on_nvme(
        "zeroimpl, NVMe offload", partial(with_zeroimpl, stage=3, store="nvme"), "zeroimpl"
    ),
    "deepspeed-nvme": _on_nvme(
        "DeepSpeed, NVMe offload, tuned",
        partial(with_deepspeed, store="nvme", **DEEPSPEED_TUNED | DEEPSPEED_NVME),
        "deepspeed",
    ),
    # The peers with their settings for a GPU
    "pytorch": Contestant("Plain PyTorch, bf16 and masters", with_masters),
    "pytorch-autocast": Contestant("Plain PyTorch, autocast", with_ddp),
    "fsdp2-gpu": Contestant("FSDP2", partial(with_fsdp2, reshard_after_forward=False)),
    "fsdp2-gpu-host": _on_host(
        "FSDP2, host offload", partial(with_fsdp2, offload=True, reshard_after_forward=False)
    ),
    # torch's fused AdamW stands in for DeepSpeed's, which nvcc would have to build first.
    "deepspeed-gpu": Contestant(
        "DeepSpeed stage 3",
        partial(with_deepspeed, adam={"torch_adam": True, "fused": True}, **DEEPSPEED_GPU),
        "deepspeed",
    ),
    "deepspeed-gpu-autoep": Contestant(
        "DeepSpeed stage 2, AutoEP",
        partial(
            with_deepspeed,
            stage=2,
            autoep={},
            adam={"torch_adam": True, "fused": True},
            overlap_comm=True,
            reduce_bucket_size=DEEPSPEED_GPU["reduce_bucket_size"],
        ),
        "deepspeed",
    ),
    "deepspeed-gpu-host": _on_host(
        "DeepSpeed, host offload",
        partial(with_deepspeed, **DEEPSPEED_GPU_HOST),
        "deepspeed",
        operator="CPUAdamBuilder",
    ),
    "deepspeed-reflow": _on_host(
        "DeepSpeed, host offload with Reflow",
        partial(with_deepspeed, **DEEPSPEED_GPU_HOST, reflow={}),
        "deepspeed",
        operator="ReflowCPUAdamBuilder",
    ),
}

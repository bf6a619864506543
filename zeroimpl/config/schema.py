"""Every key that zeroimpl acts on: its type, its default and what it does.

Each class is one block of the config, and `Config`, at the end, is the top level. A field's
docstring is its description in docs/reference/config.md, the JSON Schema and `zeroimpl config
check`. After changing one, run tests/support/config_reference.py.

DeepSpeed's other keys are in `foreign_keys`. To implement one, move it from there to here.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PrivateAttr, StringConstraints, field_validator

from zeroimpl.config.expert_parallel import ExpertParallel
from zeroimpl.config.findings import ConfigError
from zeroimpl.config.generation import Generation, HybridEngine
from zeroimpl.config.monitoring import CommsLogger, FileMonitor, FlopsProfiler, TraceConfig, Wandb
from zeroimpl.config.offload import (
    NVME_PATH_VARIABLE,
    ActivationCheckpointing,
    Aio,
    OffloadOptimizer,
    OffloadParam,
)
from zeroimpl.config.overlap import Overlap, Reflow, overlap_conflicts, overlap_warnings
from zeroimpl.config.tiling import Tiling
from zeroimpl.config.values import (
    AnyCase,
    AutoOrNames,
    ConfigBlock,
    Count,
    Dtype,
    Flag,
    Fraction,
    GroupSize,
    Names,
    NonNegative,
    Period,
    Positive,
    PositiveCount,
    PositiveSize,
    Size,
    is_unset,
    unquote,
)
from zeroimpl.config.zenflow import ZenFlow

_MONITORING_KEYS = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state"),
    *("tensorboard", "csv_monitor", "wandb", "comms_logger", "flops_profiler"),
)


class Constructor(ConfigBlock):
    """A class by name, with its arguments. They are checked when the class is built."""

    type: Annotated[str, StringConstraints(strip_whitespace=True)]
    """The name of the class."""
    params: dict[str, Any] = {}
    """Its keyword arguments."""

    @field_validator("params")
    @classmethod
    def _tidy(cls, params: dict[str, Any]) -> dict[str, Any]:
        return {key: unquote(value) for key, value in params.items() if not is_unset(value)}


class Fp16(ConfigBlock):
    enabled: Flag = False
    """Train in float16, with float32 masters and a loss scale."""
    loss_scale: NonNegative = 0.0
    """A fixed loss scale; 0 makes it dynamic."""
    initial_scale_power: Annotated[Count, Field(le=127)] = 16
    """A dynamic scale starts at 2 to this power."""
    loss_scale_window: PositiveCount = 1000
    """Steps without overflow after which the scale doubles."""
    min_loss_scale: Positive = 1.0
    """The floor of a dynamic scale. An overflow that cannot lower the scale is an error."""
    hysteresis: PositiveCount = 2
    """Overflows since the scale last grew that it takes for the scale to start halving."""
    consecutive_hysteresis: Flag = False
    """Count only overflows in a row."""
    auto_cast: Flag = False
    """Cast floating-point inputs to float16."""
    fp16_master_weights_and_grads: Flag = False
    """Keep no float32 masters: update the float16 weights, with stochastic rounding."""


class Bf16(ConfigBlock):
    enabled: Flag = False
    """Train in bfloat16, with float32 masters."""
    check_grad_overflow: Flag = True
    """Skip a step whose gradients are not finite."""
    bf16_optimizer_states: Flag = False
    """Keep the fused optimizers' state in bfloat16."""
    bf16_master_weights_and_grads: Flag = False
    """Keep no float32 masters: update the bfloat16 weights, with stochastic rounding."""


class TorchAutocast(ConfigBlock):
    strict = False

    enabled: Flag = False
    """Run the forward under `torch.autocast`."""
    dtype: Dtype | None = None
    """The dtype of autocast; unset is torch's choice for the device."""


class DataTypes(ConfigBlock):
    strict = False

    grad_accum_dtype: Dtype | None = None
    """The dtype in which gradients add up; unset keeps long sums of 16-bit ones in float32."""
    buffer_dtype: Dtype | None = None
    """The dtype of floating-point buffers; unset leaves them as they are."""
    keep_in_fp32_modules: AutoOrNames = "auto"
    """Name patterns of what stays in float32; "auto" follows a Transformers model's own list."""
    param_dtype: Dtype | None = None
    """It is only checked, and must agree with the `fp16` and `bf16` blocks."""


class LeafModule(ConfigBlock):
    classes: Names = []
    """Modules of these classes, by plain or qualified name, each become one unit."""
    names: Names = []
    """Modules with these full names each become one unit."""
    name_suffixes: Names = []
    """Modules whose names end in one of these each become one unit."""


class ErrorFeedback(ConfigBlock):
    err_beta: Fraction = 0.8
    """How much of the earlier error stays in its running mean; 0 keeps only the last one."""
    reset_T: PositiveCount = 1024
    """Steps after which the error is forgotten."""


class ZeroOptimization(ConfigBlock):
    aliases: ClassVar[dict[str, str]] = {
        "stage3_prefetch_bucket_size": "prefetch_bucket_size",
        "stage3_max_live_parameters": "max_live_parameters",
        "stage3_max_reuse_distance": "max_reuse_distance",
        "stage3_param_persistence_threshold": "param_persistence_threshold",
        "stage3_model_persistence_threshold": "model_persistence_threshold",
        "stage3_gather_16bit_weights_on_model_save": "gather_16bit_weights_on_model_save",
        "stage3_gather_fp16_weights_on_model_save": "gather_16bit_weights_on_model_save",
        "cpu_offload": "offload_optimizer",
        "cpu_offload_param": "offload_param",
        "cpu_offload_params": "offload_param",
    }

    stage: Annotated[Count, Field(le=3)] = 0
    """What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also parameters."""
    overlap_comm: Flag = True
    """Communicate while computing."""
    reduce_bucket_size: PositiveSize | None = None
    """Gradient elements whose reduction may be in flight."""
    prefetch_bucket_size: Size | None = None
    """Elements gathered ahead of their use; 0 is none, and unset is about one block."""
    max_live_parameters: Size | None = None
    """The most elements that are held gathered, unless the units in use need more."""
    max_reuse_distance: Size | None = None
    """A unit needed again within this many elements stays gathered; unset releases after use."""
    param_persistence_threshold: Size | None = None
    """Parameters up to this size stay gathered; unset keeps only stray small ones."""
    model_persistence_threshold: Size | None = None
    """The most elements that stay gathered because they are small."""
    sub_group_size: Size | None = None
    """The most elements in one tile of the step, rounded up to a multiple of 4096."""
    gather_16bit_weights_on_model_save: Flag = False
    """Tells `Trainer` and Accelerate to save whole weights; `save_16bit_model` always does."""
    leaf_module: LeafModule = LeafModule()
    """Modules that are never split into several units."""
    offload_param: OffloadParam = OffloadParam()
    """Where the shards of the weights are kept, at stage 3."""
    offload_optimizer: OffloadOptimizer = OffloadOptimizer()
    """Where masters, optimizer state and, from stage 2, gradients are kept."""
    reflow: Reflow | None = None
    """Overlap the offloaded update with the passes, and choose the cores of its worker."""
    zenflow: ZenFlow | None = None
    """Update the columns with the largest gradients in each step, and the others less often."""
    mics_shard_size: GroupSize = None
    """Shard within groups of this many consecutive ranks, and replicate across them."""
    mics_hierarchical_params_gather: Flag = False
    """Use hierarchical collectives, so that no element crosses between two nodes twice."""
    zero_hpz_partition_size: PositiveCount = 1
    """Keep a secondary shard of the weights in groups of this many ranks, for later gathers."""
    zero_quantized_weights: Flag = False
    """Gather weights as blocks of 8-bit integers."""
    zero_quantized_nontrainable_weights: Flag = False
    """Store, offload and gather frozen matrices as blocks of 8-bit integers."""
    zero_quantized_gradients: Flag = False
    """Send gradients between nodes as blocks of 4-bit integers."""
    zeropp_loco_param: ErrorFeedback | None = None
    """Error feedback: add the quantization error to the next gradient."""


class CheckpointConfig(ConfigBlock):
    strict = False

    use_node_local_storage: Flag = False
    """Each host saves to a disk of its own. Without it, all ranks must see the same directory."""
    load_universal: Flag = False
    """With no tag given, load DeepSpeed's `latest_universal`, until zeroimpl has saved there."""
    async_save: Flag = False
    """`save_checkpoint` returns after a snapshot in host memory, and a thread writes it."""
    resume_loaders: Flag | None = None
    """On a load, the engine's loaders skip used batches. Unset is true, except under the alias."""
    check_frozen_parameters: Flag = True
    """A load refuses a model whose frozen weights differ from those that the save left out."""
    keep_last: PositiveCount | None = None
    """After a save, keep only this many of the tags that differ from its tag only in digits."""


class Zeroimpl(ConfigBlock):
    min_unit_size: Size | None = None
    """Smaller neighbouring units merge; unset is 2**20 or, if less, a sixteenth of the model."""
    max_unit_size: PositiveSize = 2**28
    """Larger modules split into their children."""
    units: Names = []
    """`fnmatch` patterns on module names or class names; each match becomes exactly one unit."""
    unsharded: Names = []
    """`fnmatch` patterns on names of parameters that stay whole on every rank at stage 3."""
    float8_gathers: Flag = True
    """Gather the weights of torchao's tensorwise float8 layers in fp8. The results are the same."""
    collectives: Annotated[Literal["auto", "sockets", "stock"], AnyCase] = "auto"
    """With "stock", always use the back end's own. With "sockets", never read a peer's memory."""
    ranks_per_node: PositiveCount | None = None
    """This many consecutive ranks share a fast link; unset follows the launcher's nodes."""
    timeout: Positive = 1800.0
    """Seconds that a rank waits for its peers. If unset, the script's own timeout applies."""
    broadcast_buffers: Flag = False
    """Copy buffers to all ranks after every step too, from the first rank that is not idle."""
    overlap: Overlap = Overlap()
    """How the update of offloaded state hides behind forward and backward."""
    generation: Generation = Generation()
    """How `engine.generate` keeps the weights."""
    tiling: Tiling = Tiling()
    """Tiled MLPs and logits, for long sequences."""
    trace: TraceConfig = TraceConfig()
    """A trace of all ranks, for Perfetto and `zeroimpl report`."""


class BatchSizes(NamedTuple):
    total: int | None
    """Samples in one optimizer step over all ranks; None if the config gives no size."""
    micro: int | None
    """Samples in one forward on one rank; None if the config gives no size."""
    accumulation: int
    """Micro-batches in one optimizer step."""


class Config(ConfigBlock):
    """A whole configuration, checked and frozen. Get one from `load_config`.

    pydantic checks each value by itself. `conflicts` and `warnings` hold the rules between keys,
    and `batch_sizes` the one that also depends on the number of ranks.
    """

    strict = False
    aliases: ClassVar[dict[str, str]] = {"bfloat16": "bf16"}
    misnomers = dict.fromkeys(
        ("sp_size", "cp_size", "context_parallel_size", "context_parallel_degree", "sequence_size"),
        "sequence_parallel_size",
    )

    train_batch_size: PositiveCount | None = None
    """Samples in one optimizer step over all ranks."""
    train_micro_batch_size_per_gpu: PositiveCount | None = None
    """Samples in one forward on one rank."""
    gradient_accumulation_steps: PositiveCount | None = None
    """Micro-batches in one optimizer step; unset follows from the two sizes, or is 1."""
    managed_gradient_accumulation: Flag = True
    """The engine counts micro-batches; if false, every `step()` updates the weights."""
    gradient_clipping: NonNegative = 1.0
    """The limit on the global L2 norm of the gradients; 0 turns clipping off."""
    communication_data_type: Dtype | None = None
    """The dtype in which gradients are reduced; unset is the training dtype."""
    gradient_allreduce_op: Annotated[Literal["mean", "sum"], AnyCase] = "mean"
    """How the ranks' gradients combine: "mean" or "sum"."""
    steps_per_print: Period = None
    """Steps between printed reports; unset or infinity prints no progress lines."""
    wall_clock_breakdown: Flag = False
    """Print the time of the forward, the backward and the step, and pass it to the monitors."""
    memory_breakdown: Flag = False
    """Print the memory in use after the forward, the backward and the step, and what holds it."""
    dump_state: Flag = False
    """Print the resolved config and the units at start-up."""
    dataloader_drop_last: Flag = False
    """The loader built from `training_data` drops a short last batch."""
    optimizer: Constructor | None = None
    """The optimizer to build if the caller passes none."""
    scheduler: Constructor | None = None
    """The learning-rate scheduler to build if the caller passes none."""
    fp16: Fp16 = Fp16()
    """Mixed precision in float16."""
    bf16: Bf16 = Bf16()
    """Mixed precision in bfloat16."""
    torch_autocast: TorchAutocast = TorchAutocast()
    """Mixed precision by `torch.autocast`."""
    data_types: DataTypes = DataTypes()
    """Exceptions to the training dtype."""
    zero_optimization: ZeroOptimization = ZeroOptimization()
    """The stage and its memory budgets."""
    sequence_parallel_size: PositiveCount = 1
    """This many consecutive ranks share each batch, and each computes a slice of its tokens."""
    data_parallel_size: PositiveCount | None = None
    """Ranks over `sequence_parallel_size`. With it, the script slices a model of your own."""
    seq_parallel_communication_data_type: Dtype | None = None
    """With sequence groups, it takes the place of `communication_data_type`."""
    expert_parallel: ExpertParallel = ExpertParallel()
    """Experts split across ranks."""
    aio: Aio = Aio()
    """How swap files are read and written."""
    activation_checkpointing: ActivationCheckpointing = ActivationCheckpointing()
    """How `zeroimpl.checkpointing.checkpoint` keeps its inputs. It turns nothing on by itself."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """How `save_checkpoint` and `load_checkpoint` work."""
    hybrid_engine: HybridEngine = HybridEngine()
    """DeepSpeed's settings for generating. See also `zeroimpl.generation`."""
    tensorboard: FileMonitor = FileMonitor()
    """Scalars as TensorBoard's event files."""
    csv_monitor: FileMonitor = FileMonitor()
    """Scalars as CSV files."""
    wandb: Wandb = Wandb()
    """Scalars in Weights & Biases."""
    comms_logger: CommsLogger = CommsLogger()
    """Counts and times of collectives."""
    flops_profiler: FlopsProfiler = FlopsProfiler()
    """Floating-point operations by module."""
    zeroimpl: Zeroimpl = Zeroimpl()
    """The settings that DeepSpeed does not have."""

    _as_written: dict[str, Any] | None = PrivateAttr(default=None)

    def data_size(self, world_size: int) -> int:
        """Return how many different batches so many ranks work on at once."""
        size = self.sequence_parallel_size
        if world_size % size:
            usable = ", ".join(str(n) for n in range(1, world_size + 1) if world_size % n == 0)
            raise ConfigError(
                f"sequence_parallel_size: {size} does not divide the number of ranks "
                f"({world_size}); use one of {usable}, or start more ranks"
            )
        if self.data_parallel_size not in (None, world_size // size):
            raise ConfigError(
                f"data_parallel_size: {self.data_parallel_size} is not ranks ({world_size}) / "
                f"sequence_parallel_size ({size}); set it to {world_size // size} or leave it out"
            )
        return world_size // size

    def batch_sizes(self, world_size: int) -> BatchSizes:
        """Solve `total = micro x accumulation x ranks` for the sizes that the config leaves out.

        A sequence group counts as one rank. Raise a `ConfigError` if there is no whole solution.
        """
        batches = self.data_size(world_size)
        total, micro = self.train_batch_size, self.train_micro_batch_size_per_gpu
        steps = self.gradient_accumulation_steps
        product = (micro or 1) * (steps or 1) * batches
        if total is None:
            return BatchSizes(product if micro else None, micro, steps or 1)

        factors = {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": steps}
        given = [f"{key} ({value})" for key, value in factors.items() if value is not None]
        counted = "ranks" if batches == world_size else "sequence groups"
        formula = " x ".join([*given, f"{counted} ({batches})"])
        if micro and steps and total != product:
            remedy = f"set it to {product} or leave it out"
            if total == micro * steps * world_size:  # as Trainer and Accelerate fill in "auto"
                remedy += (
                    ". With Trainer or Accelerate, instead remove sequence_parallel_size and pass "
                    f'ParallelismConfig(sp_backend="deepspeed", sp_size={world_size // batches})'
                )
            raise ConfigError(f"train_batch_size: {total} is not {formula}; {remedy}")
        if total % product:
            raise ConfigError(
                f"train_batch_size: {total} is not a multiple of {formula}; "
                f"use a multiple of {product}, such as {total - total % product + product}"
            )
        if micro is None:
            return BatchSizes(total, total // product, steps or 1)
        return BatchSizes(total, micro, total // (micro * batches))

    def key_for_16_bit_masters(self) -> str | None:
        """Return the path of the key that asks for 16-bit masters, if its block is enabled."""
        if self.fp16.enabled and self.fp16.fp16_master_weights_and_grads:
            return "fp16.fp16_master_weights_and_grads"
        if self.bf16.enabled and self.bf16.bf16_master_weights_and_grads:
            return "bf16.bf16_master_weights_and_grads"
        return None

    def shared(self) -> dict[str, Any]:
        """Return the values that must be equal on all ranks. Disks and monitoring may differ."""
        offloads = {name: {"nvme_path"} for name in ("offload_param", "offload_optimizer")}
        own = dict.fromkeys(("aio", *_MONITORING_KEYS), True)
        return self.model_dump(exclude={**own, "zero_optimization": offloads})

    def conflicts(self) -> Iterator[tuple[str, str]]:
        """Yield the key path and the message for each value that another value rules out."""
        fp16, units = self.fp16, self.zeroimpl
        if fp16.enabled and self.bf16.enabled:
            yield "bf16.enabled", "fp16.enabled is true as well; turn one of them off"

        start = 2**fp16.initial_scale_power
        if fp16.enabled and not fp16.loss_scale and fp16.min_loss_scale > start:
            yield "fp16.min_loss_scale", f"is above the initial scale; use at most {start}"

        trained = "float16" if fp16.enabled else "bfloat16" if self.bf16.enabled else "float32"
        if self.data_types.param_dtype not in (None, trained):
            remedy = "remove this key, or enable the block that matches it"
            yield "data_types.param_dtype", f"the fp16 and bf16 blocks choose {trained}; {remedy}"

        if self.torch_autocast.enabled and self.torch_autocast.dtype == "float32":
            yield "torch_autocast.dtype", 'autocast only lowers precision; use "bf16" or "fp16"'

        if (units.min_unit_size or 0) > units.max_unit_size:
            remedy = f"use at most {units.max_unit_size}"
            yield "zeroimpl.min_unit_size", f"is above zeroimpl.max_unit_size; {remedy}"

        yield from overlap_conflicts(self)
        yield from self.zeroimpl.tiling.conflicts()

        for name in ("offload_param", "offload_optimizer"):
            offload = getattr(self.zero_optimization, name)
            applies = name == "offload_optimizer" or self.zero_optimization.stage == 3
            if applies and offload.device == "nvme" and offload.nvme_path is None:
                remedy = (
                    f"name a directory on a fast local disk, here or in {NVME_PATH_VARIABLE}, "
                    'or use "device": "cpu"'
                )
                yield f"zero_optimization.{name}.nvme_path", f'is required for "nvme"; {remedy}'

        if (zenflow := self.zero_optimization.zenflow) is not None:
            for key, message in zenflow.conflicts():
                yield f"zero_optimization.zenflow.{key}", message

    def uses_nvme(self) -> bool:
        zero = self.zero_optimization
        weights = zero.stage == 3 and zero.offload_param.device == "nvme"
        return weights or zero.offload_optimizer.device == "nvme"

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Yield the key path and the message for each value whose effect another value changes."""
        zero = self.zero_optimization
        if zero.offload_param.device != "none" and zero.stage < 3:
            reason = "has no effect: below stage 3 the weights are whole, and stay on the device"
            yield "zero_optimization.offload_param", reason
        if zero.offload_optimizer.device != "none" and zero.stage == 0:
            outcome = (
                "stage 0 shards nothing, so every rank offloads and updates a whole copy of the "
                "optimizer's state, and gradients stay on the device; stage 2 splits and offloads "
                "both"
            )
            yield "zero_optimization.offload_optimizer", outcome
        yield from overlap_warnings(self)
        yield from self.zeroimpl.tiling.warnings()
        yield from self.expert_parallel.warnings()
        quantizing = "zero_quantized_weights", "zero_quantized_nontrainable_weights"
        for key in ("zero_hpz_partition_size", *quantizing):
            if zero.stage < 3 and getattr(zero, key) != type(zero).model_fields[key].default:
                yield f"zero_optimization.{key}", "has no effect: it applies at stage 3"
        for key in ("mics_shard_size", "mics_hierarchical_params_gather"):
            if zero.stage == 0 and getattr(zero, key):
                yield f"zero_optimization.{key}", "has no effect: stage 0 shards nothing"
        if zero.zeropp_loco_param is not None and not zero.zero_quantized_gradients:
            reason = "has no effect without zero_quantized_gradients"
            yield "zero_optimization.zeropp_loco_param", reason
        if zero.zenflow is not None:
            offloaded, batches = zero.offload_optimizer.device, self.gradient_accumulation_steps
            for key, message in zero.zenflow.warnings(offloaded != "none", batches or 1):
                yield f"zero_optimization.zenflow{key}", message
        hybrid, generation = self.hybrid_engine, self.zeroimpl.generation
        if hybrid.enabled and not hybrid.pin_parameters:
            for key in sorted(generation.model_fields_set):
                yield f"zeroimpl.generation.{key}", "has no effect: pin_parameters is false"
        if self.aio.use_gds and not self.uses_nvme():
            yield "aio.use_gds", 'has no effect: nothing is offloaded to "nvme"'
        if self.zeroimpl.trace.model_fields_set - {"path"} and not self.zeroimpl.trace.path:
            yield "zeroimpl.trace", "has no effect without a path"
        for reason in self.comms_logger.warnings():
            yield "comms_logger.prof_ops", reason

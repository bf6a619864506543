"""Builds a model without weights, from a Transformers config or a number of parameters."""

import logging
import math
import os
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zeroimpl.config import Config, ConfigError
from zeroimpl.config.source import read_file
from zeroimpl.engine.simulation.events import EventKind, OpEvent
from zeroimpl.sharding.precision import Precision, gradient_dtypes, named_dtype
from zeroimpl.tools.estimate.experts import PretendedExpertGroup, expert_size
from zeroimpl.tools.estimate.job import EstimateJob
from zeroimpl.tools.estimate.pretended import PretendedRanks
from zeroimpl.tools.estimate.quantized import PackedLinear
from zeroimpl.tools.estimate.repeats import (
    BlocksDiffer,
    RepeatedBlocks,
    fill_in,
    find_repeats,
    skip,
)
from zeroimpl.tools.estimate.sequences import PretendedSequenceGroup

_WIDTH_PER_LAYER = 128
_TWELFTHS = (3, 1, 4, 4)
"""The shares of a block's four matrices: the attention's input and output, and the MLP's two."""
_PREDICT_TOKENS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
AS_UNQUANTIZED = (
    "The model's config is quantized, but these figures are for unquantized weights. Only "
    "bitsandbytes' formats are known, and only with --lora."
)


class UnknownActivations(Exception):
    """The model cannot be run. The message says why."""


@dataclass
class Model:
    name: str
    module: nn.Module
    """On the meta device."""
    runs: bool = False
    """Whether it is a Transformers model that can be run, and not only a set of shapes."""
    notes: list[str] = field(default_factory=list)
    bits: int | None = None
    """Of its frozen weights, if they are quantized."""

    @property
    def parameters(self) -> int:
        """It counts a quantized weight's own elements, and not its packed data and scales."""
        packed = [layer for layer in self.module.modules() if isinstance(layer, PackedLinear)]
        parts = {part for layer in packed for part in layer.parts()}
        plain = sum(param.numel() for param in self.module.parameters() if param not in parts)
        return plain + sum(math.prod(layer.shape) for layer in packed)

    @property
    def trainable(self) -> int:
        return sum(param.numel() for param in self.module.parameters() if param.requires_grad)

    @cached_property
    def repeats(self) -> list[RepeatedBlocks]:
        return find_repeats(self.module)

    @property
    def can_checkpoint(self) -> bool:
        return getattr(self.module, "supports_gradient_checkpointing", False)


def stand_in(parameters: int) -> Model:
    """Spread the parameters over blocks, as many as a transformer of this size tends to have."""
    layers = max(1, round((parameters / 12 / _WIDTH_PER_LAYER**2) ** (1 / 3)))
    sizes = [parameters * share // (12 * layers) for _ in range(layers) for share in _TWELFTHS]
    sizes[-1] += parameters - sum(sizes)
    matrices = [nn.Linear(1, size, bias=False, device="meta") for size in sizes if size]
    step = len(_TWELFTHS)
    blocks = (nn.Sequential(*matrices[i : i + step]) for i in range(0, len(matrices), step))
    note = f"Buffers are those of a transformer of this size with {layers} equal blocks."
    return Model("A model", nn.ModuleList(blocks), notes=[note])


def from_transformers(source: str) -> Model:
    """`source` is a config.json, a folder that has one, or a name on the hub."""
    try:
        transformers = import_module("transformers")
    except ImportError:
        remedy = "run `pip install transformers`, or give --params"
        raise ConfigError(f"{source}: reading a model needs Transformers; {remedy}") from None
    try:
        with quietly():
            config = _config(transformers, source)
            kind = _class_for(transformers, config)
            with torch.device("meta"):
                module = kind(config)
    except ConfigError:
        raise
    except Exception as error:  # a config is checked by whatever code first uses its values
        cause = f"Transformers cannot build this model ({brief(error)})"
        raise ConfigError(f"{source}: {cause}; correct it, or give --params") from None
    model = Model(kind.__name__, module.float(), True)
    if getattr(config, "quantization_config", None):
        model.notes.append(AS_UNQUANTIZED)
    return model


def loss_of(module: Any, tokens: Tensor) -> Tensor:
    """Return the loss of a Transformers model, and keep neither its logits nor a cache."""
    for part in module.modules():
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False
    if type(module).__name__.endswith(_PREDICT_TOKENS):
        return module(input_ids=tokens, labels=tokens).loss
    return module(input_ids=tokens)[0].mean()


def checkpoint_blocks(module: Any, **options: Any) -> None:
    newer = getattr(module, "activation_checkpointing_enable", None)
    (newer or module.gradient_checkpointing_enable)({"use_reentrant": False, **options})


def record(model: Model, job: EstimateJob, config: Config, micro_batch: int) -> list[OpEvent]:
    """Return the events of one micro-batch.

    Raises `UnknownActivations` if the model cannot be run here, and a ConfigError if it could not
    do this job in training either.
    """
    if not model.runs:
        raise UnknownActivations("a number of parameters does not tell them; give a model's config")
    if job.sequence_length is None:
        raise UnknownActivations("give --sequence-length, or --longest")
    module: Any = model.module
    if module.main_input_name != "input_ids":
        raise UnknownActivations(f"the model takes {module.main_input_name}, and not tokens")
    if job.checkpointing and not model.can_checkpoint:
        raise ConfigError(f"--checkpointing: {model.name} does not support it; leave it out")
    if job.sequence_length > (limit := most_positions(model) or job.sequence_length):
        raise ConfigError(
            f"--sequence-length: the model has only {limit} positions; use at most that"
        )
    length = job.sequence_length + -job.sequence_length % config.sequence_parallel_size
    shape, runs = (micro_batch, length), model.repeats
    if expert_size(config) > 1 and config.expert_parallel.moe_layer_pattern is not None:
        runs = []  # blocks that look alike may not all be split
    with quietly():
        if runs:  # A model may also fail only because some of its blocks are skipped.
            with suppress(BlocksDiffer, UnknownActivations):
                return _record(module, job, config, shape, runs)
        return _record(module, job, config, shape, [])


def _record(
    module: nn.Module,
    job: EstimateJob,
    config: Config,
    shape: tuple[int, int],
    runs: list[RepeatedBlocks],
) -> list[OpEvent]:
    from zeroimpl.tools.estimate.fake_mode import FakeWeightsMode, GpuKernelsMode
    from zeroimpl.tools.estimate.masks import windows
    from zeroimpl.tools.estimate.recording import Recorder
    from zeroimpl.tools.estimate.tiles import few_tiles, tile_copy

    fake_weights, precision = FakeWeightsMode(math.prod(shape)), Precision(config, module)
    copy: Any = fake_weights.copy_of(module, precision, runs).train()
    kernels = GpuKernelsMode if job.cluster.on_gpus else nullcontext
    options: dict[str, Any] = {
        "use_reentrant": False,
        "context_fn": lambda: (nullcontext(), kernels()),
    }
    if job.checkpointing:
        checkpoint_blocks(copy, **options)
    dtype = precision.dtype or torch.float32
    in_fp32 = {dtype, *gradient_dtypes(config, dtype)} == {torch.float32}
    tile_copy(copy, config.zeroimpl.tiling, job.cluster.on_gpus)
    groups: dict[EventKind, PretendedRanks] = {}
    if expert_size(config) > 1:
        groups[EventKind.EXCHANGE] = PretendedExpertGroup(copy, config)
    if (size := config.sequence_parallel_size) > 1:
        groups[EventKind.SEQUENCE_EXCHANGE] = PretendedSequenceGroup(copy, size, runs)
    recorder = Recorder(copy, runs, cpu_gradients=in_fp32 and not job.cluster.on_gpus)
    for kind, group in groups.items():
        group.on_send = partial(recorder.add_transfer, kind)
    for run in runs:
        skip(copy, run)

    def checkpoint_on_host(function: Any, *args: Any, **kwargs: Any) -> Any:
        with recorder.on_host():
            return checkpoint(function, *args, **options, **kwargs)

    if job.offloads_checkpoints(config):
        copy._set_gradient_checkpointing(gradient_checkpointing_func=checkpoint_on_host)

    def forward() -> Tensor:
        with ExitStack() as stack:
            if config.torch_autocast.enabled:
                stack.enter_context(torch.autocast("cpu", named_dtype(config.torch_autocast.dtype)))
            stack.enter_context(kernels())
            if size > 1:
                stack.enter_context(windows(recorder, job.cluster.on_gpus))
            return loss_of(copy, torch.ones(shape, dtype=torch.long))

    with fake_weights, torch.random.fork_rng(devices=[]), few_tiles(recorder), _blaming_the_model():
        events = recorder.record(forward)
    for run in runs:
        events = fill_in(events, run)
    return events


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    """Turn the model's errors into `UnknownActivations`. The estimator's own faults pass."""
    from zeroimpl.tools.estimate.fake_mode import NEEDS_VALUES

    try:
        yield
    except NEEDS_VALUES as error:
        raise UnknownActivations(f"the model cannot run without values ({brief(error)})") from error
    except Exception as error:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        # The modes' own frames are the last ones of any error that an operator raises.
        is_ours = module.startswith("zeroimpl.") and not function.startswith("__torch_")
        if is_ours or isinstance(error, MemoryError):
            raise
        cause = f"the model fails on a batch of tokens alone ({brief(error)}, at {module}:{line})"
        raise UnknownActivations(cause) from error


def most_positions(model: Model) -> int | None:
    """Return how many positions have embeddings, if any do. Fake tensors would not notice more."""
    module: Any = model.module
    if not (limit := getattr(module.config, "max_position_embeddings", None)):
        return None
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding))
    others = (m for m in tables if m.weight is not module.get_input_embeddings().weight)
    return limit if any(0 <= table.num_embeddings - limit <= 2 for table in others) else None


def _config(transformers: Any, source: str) -> Any:
    path = Path(source).expanduser()
    if os.path.exists(path):
        values = _from_file(transformers, path := path / "config.json" if path.is_dir() else path)
    elif path.suffix == ".json" or source.startswith((".", "/", "~")):
        raise ConfigError(f"{source}: no such file or folder")
    else:
        values, path = _from_hub(transformers, source), Path(source)
    if not isinstance(kind := values.pop("model_type", None), str):
        remedy = "give the model's config.json here, and a training config with --config"
        raise ConfigError(f'{path}: has no "model_type"; {remedy}')
    if kind not in transformers.CONFIG_MAPPING:
        remedy = "a model's own code is never run here, so update Transformers or give --params"
        raise ConfigError(f'{path}: Transformers does not know the type "{kind}"; {remedy}')
    values.pop("attn_implementation", None)  # it may name a package for GPUs
    config = transformers.CONFIG_MAPPING[kind].from_dict(dict(values))
    if values.get("tie_word_embeddings") is False:  # T5's class ties them until weights are loaded
        config.tie_word_embeddings = False
    return config


def _from_file(transformers: Any, path: Path) -> dict[str, Any]:
    """Let Transformers read the file. If it cannot, our own reader says what is wrong with it."""
    with suppress(OSError, TypeError, ValueError, AttributeError):
        if path.is_file():
            return transformers.PretrainedConfig.get_config_dict(str(path.absolute()))[0]
    return read_file(path)


def _from_hub(transformers: Any, name: str) -> dict[str, Any]:
    try:
        return transformers.PretrainedConfig.get_config_dict(name)[0]
    except Exception as error:
        cause = f"is no file or folder, and the hub did not give its config ({brief(error)})"
        raise ConfigError(f"{name}: {cause}; for a number of parameters, use --params") from None


def _class_for(transformers: Any, config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(config, getattr(kind, "config_class", None) or ()):
            return kind
    for task in ("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", ""):
        if type(config) in (classes := getattr(transformers, f"MODEL_{task}MAPPING")):
            return classes[type(config)]
    raise LookupError('its "architectures" names no known class')


@contextmanager
def quietly() -> Iterator[None]:
    """Silence logging and warnings inside a `with` block."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"

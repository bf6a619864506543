"""Predict the memory, traffic and time of each stage and store, and write the config that fits."""

import argparse
import gc
import json
import math
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroimpl.tools.estimate.cards import CARDS, rates_of
from zeroimpl.tools.estimate.job import Cluster, EstimateJob

if TYPE_CHECKING:
    from zeroimpl.tools.estimate.rates import Rates
    from zeroimpl.tools.estimate.rows import Estimator

NAME = "estimate"

_PER_NODE, _MAX_PER_NODE, _MAX_RANKS = 8, 256, 2**17
_FORMATS = {"4bit": (4, False), "4bit-double": (4, True), "8bit": (8, False)}
"""The bits of a quantized weight, and whether its scales are quantized too."""
_OF_ACTIVATIONS = (
    *("--checkpointing", "--cpu-checkpointing", "--tiling", "--sequence-size"),
    *("--sequence-length", "--longest"),
)
_COUNTS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:E\+?\d{1,2})?) ?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("model", nargs="?", metavar="MODEL", help="a config.json, its folder, or a name on the hub")
    add("--params", type=_parameters, metavar="COUNT", help="in place of a model, such as 7.5B")

    cluster = parser.add_argument_group("the cluster")
    add = cluster.add_mutually_exclusive_group().add_argument
    add("--gpus", type=_ranks, metavar="N", help="over all nodes (default: 1)")
    add("--cpu-ranks", type=_ranks, metavar="N", help="in place of GPUs")
    add = cluster.add_argument
    add("--nodes", type=_positive, metavar="N", help=f"default: one for every {_PER_NODE} GPUs")
    add("--gpu-memory", type=_capacity, metavar="SIZE", help="of each GPU, such as 80GB or 80GiB")
    add("--host-memory", type=_capacity, metavar="SIZE", help="of each node")
    add("--disk-space", type=_capacity, metavar="SIZE", help="for swap files, on each node")

    add = parser.add_argument_group("the training").add_argument
    add("--config", metavar="FILE", help="the config to start from; the flags below override it")
    add("--precision", type=str.lower, choices=["bf16", "fp16", "fp32"], help="default: bf16")
    add("--micro-batch", type=_positive, metavar="N", help="samples in a forward (default: 1)")
    add("--accumulation", type=_positive, metavar="N", help="micro-batches in a step (default: 1)")
    add("--sequence-length", type=_positive, metavar="N", help="tokens a sample, for activations")
    add("--checkpointing", action="store_true", help="recompute each block's activations")
    add("--cpu-checkpointing", action="store_true", help="and keep the blocks' inputs on the host")
    add("--tiling", action="store_true", help="compute the MLPs and the logits in tiles")
    add("--sequence-size", type=_positive, metavar="N", help="ranks that slice each sequence")
    add("--expert-size", type=_positive, metavar="N", help="ranks that split a mixture's experts")
    add("--lora", metavar="RANK", help="train only adapters: their rank, or adapter_config.json")
    add("--lora-targets", nargs="+", metavar="NAME", help="such as q_proj (default: all-linear)")
    add("--quantize", choices=_FORMATS, help="the frozen base, with bitsandbytes, as in QLoRA")
    add("--optimizer", metavar="CLASS", help="the script's, such as bitsandbytes.optim.AdamW8bit")

    add = parser.add_argument_group("the speed, for the time of a step").add_argument
    add("--rates", metavar="FILE", help="from `zeroimpl doctor --self-test --save-rates FILE`")
    add(
        "--card",
        type=str.upper,
        choices=CARDS,
        help="a GPU's published peaks, never checked on one",
    )
    add("--network-bandwidth", type=_bandwidth, metavar="RATE", help="of a node, such as 400Gbit/s")

    add = parser.add_argument_group("the result").add_argument
    add("--longest", action="store_true", help="the longest sequence that fits, with each remedy")
    add("--json", action="store_true", help="print JSON, in bytes")
    add("--output", metavar="FILE", help="write the recommended config; exit with 1 if none fits")
    add("--force", action="store_true", help="replace that file if it exists")
    add("--nvme-path", metavar="DIR", help="for the swap files of that config")


def run(options: argparse.Namespace) -> None:
    _check_flags(options)
    collects = gc.isenabled()
    gc.disable()  # its walks over all of torch's objects would take a fifth of the time
    try:
        _estimate(options)
    finally:
        if collects:
            gc.enable()


def _estimate(options: argparse.Namespace) -> None:
    from zeroimpl.config import ConfigError
    from zeroimpl.tools.estimate.configs import write_config

    answer = _longest if options.longest else _rows
    result, config = answer(estimator_for(options), options.json)
    print(json.dumps(result, indent=2, default=str) if options.json else result, flush=True)
    if options.output is not None:
        if config is None:
            raise ConfigError(f"{options.output} was not written, since nothing is known to fit")
        write_config(config, Path(options.output))
        print(f"Wrote {options.output}.", file=sys.stderr)


def _rows(estimator: "Estimator", as_json: bool) -> tuple[object, dict[str, Any] | None]:
    """Return what to print, and the recommended config."""
    from zeroimpl.tools.estimate import output
    from zeroimpl.tools.estimate.advice import advise
    from zeroimpl.tools.estimate.configs import config_for

    advice = advise(estimator)
    config = config_for(estimator.job.base, advice.choice.setting) if advice.choice else None
    if as_json:
        return output.as_json(estimator, advice, config), config
    return output.as_text(estimator, advice), config


def _longest(estimator: "Estimator", as_json: bool) -> tuple[object, dict[str, Any] | None]:
    from zeroimpl.tools.estimate import output
    from zeroimpl.tools.estimate.configs import config_for
    from zeroimpl.tools.estimate.longest import find_longest

    longest = find_longest(estimator)
    best = longest.choice.best if longest.choice else None
    config = config_for(best.estimator.job.base, best.row.setting) if best else None
    if as_json:
        return output.longest_as_json(estimator, longest, config), config
    return output.longest_as_text(estimator, longest), config


def estimator_for(options: argparse.Namespace) -> "Estimator":
    from zeroimpl.tools.estimate import configs

    cluster = _cluster(options)
    rates = _rates(options, cluster)
    base, warnings = configs.read_base(options.config, options.precision, options.nvme_path)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    sizes = {configs.MICRO_BATCH: options.micro_batch, configs.ACCUMULATION: options.accumulation}
    base |= (sizes := {key: size for key, size in sizes.items() if size})
    if options.expert_size:
        base = configs.with_expert_size(base, options.expert_size)
    if options.sequence_size:
        base = configs.with_sequence_size(base, options.sequence_size, cluster.ranks) | sizes
    if options.tiling:
        base = configs.with_tiling(base)
    if options.cpu_checkpointing:
        base = configs.with_cpu_checkpointing(base)

    from zeroimpl.tools.estimate.lora import add_lora
    from zeroimpl.tools.estimate.models import from_transformers, stand_in
    from zeroimpl.tools.estimate.quantized import Quantization
    from zeroimpl.tools.estimate.rows import Estimator

    model = stand_in(options.params) if options.params else from_transformers(options.model)
    if options.lora is not None:
        quantization = Quantization(*_FORMATS[options.quantize]) if options.quantize else None
        add_lora(model, options.lora, options.lora_targets, quantization)
    checkpointing = options.checkpointing or options.cpu_checkpointing
    length, optimizer = options.sequence_length, options.optimizer
    return Estimator(model, EstimateJob(cluster, base, length, checkpointing, optimizer, rates))


def _rates(options: argparse.Namespace, cluster: Cluster) -> "Rates | None":
    from zeroimpl.config import ConfigError
    from zeroimpl.tools.estimate.rates import read_rates

    rates = None if options.rates is None else read_rates(options.rates)
    if options.card:
        rates = rates_of(options.card, rates)
    if rates is not None and rates.on_gpus != cluster.on_gpus:
        if options.card:
            raise ConfigError("--card: CPU ranks have none; give --gpus, or --rates alone")
        cause = "CPU ranks; give --cpu-ranks, or add --card to use them for the host alone"
        cause = "GPUs; give --gpus" if rates.on_gpus else cause
        raise ConfigError(f"--rates: they were measured on {cause}")
    if options.network_bandwidth is None:
        return rates
    if rates is None or cluster.nodes == 1:
        lacking = "--rates or --card" if rates is None else "several nodes"
        raise ConfigError(f"--network-bandwidth: has no effect without {lacking}")
    return rates.model_copy(update={"network": options.network_bandwidth})


def _check_flags(options: argparse.Namespace) -> None:
    from zeroimpl.config import ConfigError

    has_length = options.sequence_length or options.longest
    for flag in (flag for flag in _OF_ACTIVATIONS if vars(options)[flag[2:].replace("-", "_")]):
        if options.params:
            raise ConfigError(f"{flag}: activations need a model's config in place of --params")
        if not has_length:
            raise ConfigError(f"{flag}: needs --sequence-length or --longest")
    if options.cpu_checkpointing and options.cpu_ranks:
        raise ConfigError("--cpu-checkpointing: saves nothing on CPU ranks; give --checkpointing")
    memory = "--host-memory" if options.cpu_ranks else "--gpu-memory"
    has_memory = options.host_memory if options.cpu_ranks else options.gpu_memory
    if options.longest and not has_memory:
        raise ConfigError(f"--longest: needs {memory}, to know what fits")
    if options.params and options.lora is not None:
        raise ConfigError("--lora: needs a model's config in place of --params")
    if options.params and options.expert_size:
        raise ConfigError("--expert-size: needs a model's config in place of --params")
    if options.quantize and options.lora is None:
        raise ConfigError("--quantize: quantized weights cannot be trained; add --lora")
    if options.lora_targets and options.lora is None:
        raise ConfigError("--lora-targets: has no effect without --lora")
    if (options.rates is not None or options.card) and not has_length:
        flag = "--card" if options.card else "--rates"
        raise ConfigError(
            f"{flag}: the time of a step needs a model's config and --sequence-length"
        )
    if options.cpu_ranks and options.gpu_memory:
        raise ConfigError("--gpu-memory: CPU ranks have none; give --host-memory")
    if options.output is None:
        if options.force:
            raise ConfigError("--force: has no effect without --output")
        if options.nvme_path is not None and not options.json:
            raise ConfigError("--nvme-path: has no effect without --output or --json")
        return
    if not has_memory:
        raise ConfigError(f"--output: needs {memory}, to choose a config that fits")
    path = Path(options.output)
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ConfigError(f"--output: {str(path)!r} is not a file in a folder that exists")
    if path.exists() and not options.force:
        raise ConfigError(f"--output: {path} exists; choose another name, or add --force")


def _cluster(options: argparse.Namespace) -> Cluster:
    from zeroimpl.config import ConfigError

    ranks = options.cpu_ranks or options.gpus or 1
    nodes = options.nodes or (1 if options.cpu_ranks else math.ceil(ranks / _PER_NODE))
    if ranks % nodes:
        raise ConfigError(
            f"--nodes: {ranks} rank(s) do not spread evenly over {nodes} nodes; give a number of "
            "nodes that divides the ranks of the whole job"
        )
    if ranks // nodes > _MAX_PER_NODE:
        raise ConfigError(
            f"--nodes: a node can have at most {_MAX_PER_NODE} ranks; give more nodes"
        )
    limits = options.gpu_memory, options.host_memory, options.disk_space
    return Cluster(ranks, nodes, not options.cpu_ranks, *limits)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^31")
    return int(text)


def _ranks(text: str) -> int:
    if (count := _positive(text)) > _MAX_RANKS:
        raise argparse.ArgumentTypeError(f"at most {_MAX_RANKS} ranks can be estimated")
    return count


def _parameters(text: str) -> int:
    plain = text.strip().upper().replace("_", "")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", plain):
        plain = plain.replace(",", "")
    match = re.fullmatch(rf"{_NUMBER}([KMBGT]?)", plain)
    if not match or not 1e3 <= (count := round(float(match[1]) * _COUNTS[match[2]])) <= 1e14:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count from 1K to 100T, such as 7.5B")
    return count


def _bandwidth(text: str) -> float:
    """Parse a rate into bytes a second. A bare Gb is refused, since it looks too like GB."""
    match = re.fullmatch(rf"(?i:{_NUMBER}([MGT]))((?i:bit)|b(?=ps|/s)|B)(?:/s|ps)?", text.strip())
    if not match or not (rate := float(match[1]) * _COUNTS[match[2].upper()]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate, such as 400Gbit/s or 50GB/s")
    return rate if match[3] == "B" else rate / 8


def _capacity(text: str) -> int:
    """Parse a size. GB is 10^9 bytes, as in the tables. GiB and a bare G are 2^30."""
    match = re.fullmatch(rf"{_NUMBER}([KMGTP])(IB|I|B|)", text.strip().upper())
    base = 1000 if match and match[3] == "B" else 1024
    if not match or not (size := round(float(match[1]) * base ** ("KMGTP".index(match[2]) + 1))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size with a unit, such as 80GB")
    return size

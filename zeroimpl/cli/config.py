"""Check or tidy a config file, or print the JSON Schema of configs."""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zeroimpl.config import Config
    from zeroimpl.config.findings import Findings

NAME = "config"

_CHECK = "Print the resolved config and what each key will do. Exit with 1 if it has problems."
_TIDY = "Print the config as the strict JSON that Trainer, Accelerate and Lightning can read."
_SCHEMA = "Print the JSON Schema, for an editor."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    check = actions.add_parser("check", help=_CHECK, description=_CHECK, allow_abbrev=False)
    check.add_argument("file", metavar="FILE", help="a JSON or YAML file")
    check.add_argument("--ranks", type=_rank_count, metavar="N", help="check the batch for N ranks")
    check.add_argument("--json", action="store_true", help="print only the resolved config")
    check.set_defaults(action=_check)
    tidy = actions.add_parser("tidy", help=_TIDY, description=_TIDY)
    tidy.add_argument("file", metavar="FILE", help="a JSON or YAML file")
    tidy.set_defaults(action=_tidy)
    actions.add_parser("schema", help=_SCHEMA, description=_SCHEMA).set_defaults(action=_schema)


def run(options: argparse.Namespace) -> None:
    options.action(options)


def _schema(options: argparse.Namespace) -> None:
    from zeroimpl.config.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))


def _tidy(options: argparse.Namespace) -> None:
    print(json.dumps(_tidied(options.file), indent=2, default=str))


def _tidied(file: str) -> dict[str, Any]:
    from zeroimpl.config import read_config
    from zeroimpl.config.tidy import tidy

    return tidy(read_config(file))


def _is_tidy(file: str) -> bool:
    """Return whether a library that parses the file as strict JSON gets what zeroimpl gets."""
    try:
        return bool(json.loads(Path(file).read_text(encoding="utf-8")) == _tidied(file))
    except (OSError, ValueError):
        return False


def _check(options: argparse.Namespace) -> None:
    from zeroimpl.config import ConfigError
    from zeroimpl.config.load import examine

    config, findings = examine(options.file)
    ranks = options.ranks or _implied_ranks(config)
    _check_as_engine(config, findings, ranks)
    if not findings.problems and options.json:
        print(json.dumps(_resolved(config, findings), indent=2, default=repr))
    elif not findings.problems:
        _describe(config, findings, ranks)
        if not _is_tidy(options.file):
            print(
                "Trainer, Accelerate and Lightning parse a config themselves, and may misread "
                "this spelling. Give them the output of `zeroimpl config tidy`."
            )
    sys.stdout.flush()
    for warning in findings.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if findings.problems:
        raise ConfigError(*findings.problems)


def _resolved(config: "Config", findings: "Findings") -> dict[str, Any]:
    """Dump the config. An "auto" in `params` stays, since that argument may have no default."""
    resolved = config.model_dump()
    for path in findings.automatic:
        block, is_argument, name = path.partition(".params.")
        if is_argument:
            resolved[block]["params"][name] = "auto"
    return resolved


def _check_as_engine(config: "Config", findings: "Findings", ranks: int) -> None:
    """Add the checks that an engine makes: the batch sizes, the optimizer and the scheduler."""
    from zeroimpl.config import ConfigError

    if config.optimizer is None and config.scheduler is None:  # then torch need not be imported
        try:
            config.batch_sizes(ranks)
        except ConfigError as error:
            findings.problems += error.problems
        return
    from zeroimpl.engine.validation import validate_config

    scheduler = config.scheduler
    if scheduler and (path := "scheduler.params.total_num_steps") in findings.automatic:
        remedy = "which only Trainer and Accelerate fill in; other scripts need a number"
        findings.warn(path, f'is "auto", {remedy}')
        params = {**scheduler.params, "total_num_steps": 2**52}
        scheduler = scheduler.model_copy(update={"params": params})
    validate_config(config, findings, ranks, config.optimizer, scheduler)


def _implied_ranks(config: "Config") -> int:
    """Return the number of ranks that the sizes imply, or the fewest if they leave it open."""
    micro, steps = config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps
    batches = (config.train_batch_size or 0) // (micro * steps) if micro and steps else 1
    return (config.data_parallel_size or max(1, batches)) * config.sequence_parallel_size


def _describe(config: "Config", findings: "Findings", ranks: int) -> None:
    from zeroimpl.config.effects import effects

    found = list(effects(config))
    active = [effect for effect in found if not effect.inactive]
    idle = [f"{e.path} = {_shown(e.value)}: {e.inactive}" for e in found if e.inactive and e.given]
    given = [f"{e.path} = {_shown(e.value)}\n      {e.meaning}" for e in active if e.given]
    _section("Set by the file", given)
    _section('"auto", so the default unless Trainer or Accelerate fills it in', findings.automatic)
    _section("Defaults", (f"{e.path} = {_shown(e.value)}" for e in active if not e.given))
    _section("Without effect here", [*idle, *findings.harmless])
    total, micro, steps = config.batch_sizes(ranks)
    size = f" x {micro} sample(s) = {total} sample(s)" if total else ""
    who, sharing = f"{ranks} rank(s)", config.sequence_parallel_size
    if sharing > 1:
        who = f"{ranks // sharing} sequence group(s) of {sharing} ranks"
    print(f"A step is {who} x {steps} micro-batch(es){size}.")


def _section(title: str, entries: Iterable[str]) -> None:
    if entries := list(entries):
        print(f"{title}:", *(f"  {entry}" for entry in entries), "", sep="\n")


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, default=repr)


def _rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks, 1 or more")
    return int(text)

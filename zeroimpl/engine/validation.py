"""Finding all the problems of a config at once, without a model.

`load_config` cannot check the batch sizes, which need the number of ranks, or the `optimizer` and
`scheduler` blocks, which need torch and may be overruled by the caller's own objects.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from zeroimpl.config import Config, ConfigError, ConfigSource
from zeroimpl.config.findings import Findings
from zeroimpl.config.load import examine
from zeroimpl.config.schema import Constructor
from zeroimpl.optim.factory import build_optimizer, build_scheduler


def validate_config(
    config: Config,
    findings: Findings,
    ranks: int,
    optimizer: Constructor | None,
    scheduler: Constructor | None,
) -> None:
    """Add the problems of the batch sizes, and of the two blocks, built on stand-in parameters."""
    with _noting(findings, "train_batch_size"):
        config.batch_sizes(ranks)
    if optimizer is None and scheduler is None:
        return
    values = scheduler.params.values() if scheduler else ()
    count = max([1, *(len(value) for value in values if isinstance(value, list | tuple))])
    groups = [{"params": [nn.Parameter(torch.zeros(1))]} for _ in range(count)]
    built = build_optimizer(None, groups)
    with _noting(findings, "optimizer"):
        built = build_optimizer(optimizer, groups)
    with _noting(findings, "scheduler"):
        build_scheduler(scheduler, built)


@contextmanager
def all_problems_at_once(
    source: ConfigSource,
    ranks: int,
    settle: Callable[[Config], Config],
    own_optimizer: bool,
    own_scheduler: bool,
) -> Iterator[None]:
    """Widen the first `ConfigError` of an engine's start-up to those that would follow it."""
    try:
        yield
    except ConfigError as error:
        try:
            config, findings = examine(source)
            config = settle(config)
        except ConfigError:
            raise error from None
        optimizer = None if own_optimizer else config.optimizer
        schedules = not own_scheduler and (own_optimizer or optimizer is not None)
        validate_config(config, findings, ranks, optimizer, config.scheduler if schedules else None)
        raise ConfigError(*dict.fromkeys([*error.problems, *findings.problems])) from None


@contextmanager
def _noting(findings: Findings, path: str) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except ConfigError as error:
            findings.problems += error.problems
    for warning in caught:
        findings.warn(path, str(warning.message))

"""The timeout that a script has chosen, which counts wherever the config sets none.

Half an hour is never taken for a choice: it is torch's default, and Trainer and Lightning pass it
when their user has said nothing. Nor are NCCL's default ten minutes, on a group that uses NCCL.
"""

import math
import os
import weakref
from datetime import timedelta

import torch.distributed as dist

from zeroimpl.config import Config
from zeroimpl.torch_private import backend_timeouts

DEFAULT = Config().zeroimpl.timeout

_NCCL_DEFAULT = timedelta(minutes=10)
_LONGEST = timedelta(days=100 * 365)  # torch's deadlines overflow after 292 years

_given: weakref.WeakKeyDictionary[dist.ProcessGroup, float] = weakref.WeakKeyDictionary()
"""What `init_distributed` was told, by the default group of that time."""


def of_the_script(*groups: dist.ProcessGroup | None) -> float | None:
    """Return the seconds chosen for the first of `groups` that has a choice.

    After them comes the default group, and then DEEPSPEED_TIMEOUT.
    """
    for group in (*groups, dist.group.WORLD):
        if group is not None and (seconds := _given.get(group) or _of_group(group)):
            return seconds
    return _of_variable()


def from_argument(timeout: timedelta | None) -> float | None:
    """Check the argument of `init_distributed`, and return its seconds if it is a choice."""
    if timeout is None or timeout == dist.default_pg_timeout:
        return None
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ValueError(
            f"timeout must be a positive timedelta, such as timedelta(hours=2), not {timeout!r}."
        )
    return min(timeout, _LONGEST).total_seconds()


def choose_for_default_group(seconds: float) -> None:
    assert dist.group.WORLD is not None
    _given[dist.group.WORLD] = seconds


def as_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _LONGEST.total_seconds()))


def _of_group(group: dist.ProcessGroup) -> float | None:
    defaults = {dist.default_pg_timeout}
    if dist.get_backend(group) == "nccl":
        defaults.add(_NCCL_DEFAULT)
    chosen = set(backend_timeouts(group)) - defaults
    return max(chosen).total_seconds() if chosen else None


def _of_variable() -> float | None:
    if not (text := os.environ.get("DEEPSPEED_TIMEOUT")):
        return None
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    if not minutes > 0:
        raise ValueError(f"DEEPSPEED_TIMEOUT must be a positive number of minutes, not {text!r}.")
    return as_timedelta(60 * minutes).total_seconds()

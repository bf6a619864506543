"""Options that a compressed optimizer adds to the groups of the plain one that it extends."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer


class MoreOptions(Optimizer, ABC):
    """They lie in the groups, so the ranks compare them and checkpoints hold them."""

    _more: Mapping[str, Any] = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.defaults.update({k: v for k, v in self._more.items() if k not in self.defaults})
        group = {**self.defaults, **param_group}
        if not group.get("adam_w_mode", True):
            raise ValueError(
                f"{type(self).__name__} only has decoupled weight decay. Remove adam_w_mode."
            )
        self._check(group)
        super().add_param_group(param_group)
        if any(param.is_complex() for param in param_group["params"]):
            self.param_groups.pop()
            raise ValueError("A complex parameter has no sign to send. Store it with view_as_real.")

    @abstractmethod
    def _check(self, group: Mapping[str, Any]) -> None:
        """Raise unless a group's values of the added options can be used."""


def require_counts(group: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if not isinstance(group[name], int) or group[name] < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {group[name]!r}.")

"""One micro-batch as a list of events: what it does to the weights and to memory, in order.

The simulator replays such a list in place of running the model. `zeroimpl estimate` records it
from a real forward and backward. Where that is not possible, `assumed_events` makes one up.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from zeroimpl.sharding.plan import join_path


class EventKind(enum.Enum):
    # The event's name is the path of a module.
    PRE_FORWARD = enum.auto()
    POST_FORWARD = enum.auto()
    PRE_BACKWARD = enum.auto()
    """Backward has reached the module's output. It is recorded only for repeated blocks."""

    # The event's name is that of a parameter.
    USE = enum.auto()
    """An operator of the forward, or of a recompute, reads the weight."""
    SAVE = enum.auto()
    """Autograd saves the weight for backward."""
    UNPACK = enum.auto()
    """Backward reads the saved weight."""
    GRADIENT = enum.auto()
    """Autograd has computed the parameter's gradient."""

    # The event has no name.
    END_OF_FORWARD = enum.auto()
    END_OF_BACKWARD = enum.auto()


class OpEvent(NamedTuple):
    kind: EventKind
    name: str = ""
    rise: int = 0
    """The most bytes by which the activations have exceeded their size at the previous event."""
    net: int = 0
    """The bytes by which the activations have changed since the previous event."""
    cast: int = 0
    """If the saved or unpacked weight is autocast's copy, its bytes. They are not in `net`."""


def assumed_events(model: nn.Module, named: Mapping[str, nn.Parameter]) -> list[OpEvent]:
    """Return the events of a model that calls each module once, in order, with no activations.

    `named` has the planned parameters, which include any of the optimizer's outside the model.
    """
    names = {param: name for name, param in named.items()}
    unseen = dict(names)
    forward: list[OpEvent] = []
    backward: list[OpEvent] = []  # in reverse

    def call(module: nn.Module, path: str) -> None:
        forward.append(OpEvent(EventKind.PRE_FORWARD, path))
        for param in module.parameters(recurse=False):
            if unseen.pop(param, None):  # a tied weight's gradient is complete at its first use
                backward.append(OpEvent(EventKind.GRADIENT, names[param]))
            if not isinstance(module, nn.Embedding):  # whose backward needs only the indices
                forward.append(OpEvent(EventKind.SAVE, names[param]))
                backward.append(OpEvent(EventKind.UNPACK, names[param]))
        for name, child in module.named_children():
            call(child, join_path(path, name))
        forward.append(OpEvent(EventKind.POST_FORWARD, path))

    call(model, "")
    for name in unseen.values():
        forward.append(OpEvent(EventKind.USE, name))
        backward.append(OpEvent(EventKind.GRADIENT, name))
    forward.append(OpEvent(EventKind.END_OF_FORWARD))
    return [*forward, *reversed(backward), OpEvent(EventKind.END_OF_BACKWARD)]

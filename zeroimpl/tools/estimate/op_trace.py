"""A tape: what one micro-batch does to the model's weights, and to memory, in order."""

import enum
from typing import NamedTuple

from torch import nn

from zeroimpl.sharding.plan import join_path


class Act(enum.Enum):
    """The first two are a module's, the next four a parameter's."""

    ENTER = enum.auto()
    LEAVE = enum.auto()
    ON_DEMAND = enum.auto()
    """An operation of the forward, or of a recompute, uses it."""
    SAVE = enum.auto()
    """Autograd keeps it for backward."""
    READ = enum.auto()
    DELIVER = enum.auto()
    """Its gradient is there."""
    RETURN = enum.auto()
    """Backward has come to the output of a block."""
    TURN = enum.auto()
    """The forward ends and the backward begins."""
    END = enum.auto()


class OpEvent(NamedTuple):
    act: Act
    name: str = ""
    rise: int = 0
    """How far the bytes of activations have risen since the last event, at most."""
    net: int = 0
    """How far they have changed."""
    cast: int = 0
    """The bytes of a saved or read weight that is autocast's copy. They are not in `net`."""


Tape = list[OpEvent]


def assumed_tape(model: nn.Module) -> Tape:
    """Return the tape of a model that calls each module once, in order, and has no activations."""
    names = {param: name for name, param in model.named_parameters()}
    forward: Tape = []
    backward: Tape = []
    delivered = set()

    def call(module: nn.Module, path: str) -> None:
        forward.append(OpEvent(Act.ENTER, path))
        for param in module.parameters(recurse=False):
            if param.requires_grad and param not in delivered:
                delivered.add(param)
                backward.append(OpEvent(Act.DELIVER, names[param]))
            if not isinstance(module, nn.Embedding):
                forward.append(OpEvent(Act.SAVE, names[param]))
                backward.append(OpEvent(Act.READ, names[param]))
        for name, child in module.named_children():
            call(child, join_path(path, name))
        forward.append(OpEvent(Act.LEAVE, path))

    call(model, "")
    return [*forward, OpEvent(Act.TURN), *reversed(backward), OpEvent(Act.END)]

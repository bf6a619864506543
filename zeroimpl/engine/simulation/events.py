"""One micro-batch as a list of events: what it does to the weights and to memory, in order.

The simulator replays such a list in place of running the model. `zeroimpl estimate` records it
from a real forward and backward. Where that is not possible, `assumed_events` makes one up.
"""

import enum
from collections.abc import Mapping
from typing import NamedTuple

import torch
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
    HOLD = enum.auto()
    """A loop over tiles begins, for all of which the weight stays gathered."""
    DROP = enum.auto()
    """That loop ends."""

    # The event's name is the path of a split layer, a dot, and what the layer does.
    EXCHANGE = enum.auto()
    """The layer's ranks exchange tensors, of which each sends an equal part to every peer."""
    SEQUENCE_EXCHANGE = enum.auto()
    """The same within a sequence group."""

    # The event has no name.
    OFFLOAD = enum.auto()
    """A checkpoint's input is copied to the host, where it stays until backward copies it back."""
    RELOAD = enum.auto()
    END_OF_FORWARD = enum.auto()
    END_OF_BACKWARD = enum.auto()


class Kernel(str, enum.Enum):
    """The kinds of kernel whose rates differ. In a product's name, T is a transposed factor."""

    MATMUL_NT = "matmul_nt"  # a linear layer's forward
    MATMUL_NN = "matmul_nn"  # the gradient of its input
    MATMUL_TN = "matmul_tn"  # the gradient of its weight
    ATTENTION = "attention"
    ATTENTION_BACKWARD = "attention_backward"
    ELEMENTWISE = "elementwise"
    EXPONENTIAL = "exponential"  # element-wise, but with a costly function
    DEQUANTIZE = "dequantize"  # of bitsandbytes' 4-bit weights


class Operator(NamedTuple):
    """A call of one of torch's operators, as far as its time depends on it."""

    kernel: Kernel | None
    """None if it runs none, as a view does."""
    dtype: torch.dtype
    size: float
    """What the rate depends on: a product's FLOPs per byte, the length of attention's sequence,
    and for the others the bytes of the largest tensor."""
    work: int
    """FLOPs for products and attention, and otherwise the bytes that are read and written."""


class OpEvent(NamedTuple):
    kind: EventKind
    name: str = ""
    rise: int = 0
    """The most bytes by which the activations have exceeded their size at the previous event."""
    net: int = 0
    """The bytes by which the activations have changed since the previous event."""
    cast: int = 0
    """If the saved or unpacked weight is autocast's copy, its bytes. They are not in `net`."""
    operators: tuple[Operator, ...] = ()
    """Those that have run since the previous event."""
    saved: int = 0
    """How many tensors autograd has saved since then."""
    sent: int = 0
    """The bytes that this rank sends in an exchange, or copies to or from the host."""


def assumed_events(
    model: nn.Module, named: Mapping[str, nn.Parameter], sent: Mapping[str, int] | None = None
) -> list[OpEvent]:
    """Return the events of a model that calls each module once, in order, with no activations.

    `named` has the planned parameters, which include any of the optimizer's outside the model.
    `sent` has, by the path of a split layer, the bytes of each exchange before and after its call.
    """
    names = {param: name for name, param in named.items()}
    unseen = dict(names)
    forward: list[OpEvent] = []
    backward: list[OpEvent] = []  # in reverse

    def exchange(path: str, what: str) -> None:
        if sent and path in sent:
            forward.append(OpEvent(EventKind.EXCHANGE, f"{path}.{what}", sent=sent[path]))
            backward.append(OpEvent(EventKind.EXCHANGE, f"{path}.{what} grad", sent=sent[path]))

    def call(module: nn.Module, path: str) -> None:
        forward.append(OpEvent(EventKind.PRE_FORWARD, path))
        exchange(path, "input")
        for param in module.parameters(recurse=False):
            if unseen.pop(param, None):  # a tied weight's gradient is complete at its first use
                backward.append(OpEvent(EventKind.GRADIENT, names[param]))
            if not isinstance(module, nn.Embedding):  # whose backward needs only the indices
                forward.append(OpEvent(EventKind.SAVE, names[param]))
                backward.append(OpEvent(EventKind.UNPACK, names[param]))
        for name, child in module.named_children():
            call(child, join_path(path, name))
        exchange(path, "output")
        forward.append(OpEvent(EventKind.POST_FORWARD, path))

    call(model, "")
    for name in unseen.values():
        forward.append(OpEvent(EventKind.USE, name))
        backward.append(OpEvent(EventKind.GRADIENT, name))
    forward.append(OpEvent(EventKind.END_OF_FORWARD))
    return [*forward, *reversed(backward), OpEvent(EventKind.END_OF_BACKWARD)]

"""ZenFlow's bookkeeping: when columns are selected, whose turn it is, and with which options.

Each parameter counts its own steps, as in Adam, and keeps all of this as plain numbers in
`optimizer.state`. They are the same on all ranks and know nothing of shards, so a checkpoint
carries them to any layout:

    selected      the numbers of the selected columns. The warm-up has no such key
    selected_at   the step in which they were selected
    interval      the steps in this round, in which every stripe has one turn: see Note [Stripes]
    turn          how many of those are done
    waiting       (first stripe, stop, steps, sum of the rates) since each range's last turn
    late          (first stripe, stop, weight decay) of the updates that the next step will apply
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from zeroimpl.kernels import AdamSettings

KEYS = frozenset({"selected", "selected_at", "interval", "turn", "waiting", "late"})
MAX_AUTO_INTERVAL = 8
"""The longest automatic interval, which a matrix with hardly any other gradients would exceed."""

State = dict[str, Any]


class Turn(NamedTuple):
    """A range of stripes, with the steps whose gradients it has added up."""

    first: int
    stop: int
    steps: int
    lr_sum: float


def count_selected(columns: int, ratio: float) -> int:
    return max(1, int(columns * ratio))


def top_columns(scores: Tensor, ratio: float) -> tuple[int, ...]:
    """Return the columns with the largest scores, in order. Of equal ones, the first wins.

    Scores are compared in float32, which hides the order in which the ranks' terms were added.
    """
    ranking = scores.float().sort(descending=True, stable=True).indices
    return tuple(sorted(ranking[: count_selected(len(scores), ratio)].tolist()))


def steps_to_catch_up(scores: Tensor, selected: Sequence[int]) -> float:
    """Return in how many steps an average other column adds up to a selected one's gradient."""
    inside = float(scores[list(selected)].sum())
    outside = (float(scores.sum()) - inside) / (len(scores) - len(selected))
    return inside / len(selected) / outside if outside > 0 else math.inf


def auto_interval(steps: Sequence[float], share: float) -> int:
    """Return the shortest interval that covers the `steps_to_catch_up` of a share of matrices."""
    needed = sorted(steps)[max(1, int(share * len(steps))) - 1]
    return max(1, math.ceil(min(needed, MAX_AUTO_INTERVAL)))


def take_turn(state: State, stripes: int, lr: float) -> list[Turn]:
    """Count a step for all stripes, and return the ranges that this step is to update.

    There is one, unless the interval has changed, so that its stripes have waited unequally long.
    """
    turn, interval = state["turn"], state["interval"]
    first, stop = stripes * turn // interval, stripes * (turn + 1) // interval
    due, waiting = [], [(first, stop, 0, 0.0)]
    for start, end, steps, lr_sum in state.get("waiting", [(0, stripes, 0, 0.0)]):
        counted = steps + 1, lr_sum + lr
        due.append(Turn(max(start, first), min(end, stop), *counted))
        waiting += [(start, min(end, first), *counted), (max(start, stop), end, *counted)]
    state["turn"] = (turn + 1) % interval
    state["waiting"] = tuple(sorted(span for span in waiting if span[0] < span[1]))
    return [span for span in due if span.first < span.stop]


def settings_for(turn: Turn, adam: AdamSettings, step: int) -> tuple[AdamSettings, float]:
    """Return the options of one update that stands for n steps, and the factor for their sum.

    The sum of n noisy gradients, over sqrt(n), has the second moment of one, so a column keeps its
    moments when it is selected. The moments decay n times. To go as far as n steps would, the rate
    must be sqrt(n) times theirs if the gradients are mostly noise, and n times if they agree. It is
    the geometric mean of the two.
    """
    if turn.steps == 1:
        return adam, 1.0
    root = math.sqrt(turn.steps)
    lr, eps = turn.lr_sum / math.sqrt(root), adam.eps
    if adam.bias_correction:  # the kernel's own would raise the new betas to the power of `step`
        second = math.sqrt(1 - adam.beta2**step)
        lr, eps = lr * second / (1 - adam.beta1**step), eps * second
    factor = (turn.lr_sum / lr if lr else 0.0) if adam.decoupled else root
    betas = adam.beta1**turn.steps, adam.beta2**turn.steps
    decay = adam.weight_decay * factor
    return AdamSettings(lr, *betas, eps, decay, adam.decoupled, False, adam.maximize), 1 / root

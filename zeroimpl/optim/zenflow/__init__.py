"""ZenFlow: Adam that spares the host most of its updates. It changes the mathematics.

In each matrix, the few columns with the largest gradients are *selected*, and the device updates
them in every step. The host adds up the gradients of the other elements, which take *turns*. With
an interval of 4, each step updates a quarter of them, from the sum of their last four gradients.

docs/guides/zenflow.md has the rule.

    updater.py    `ZenFlowUpdater`: the order of things in a step
    rule.py       when columns are selected, whose turn it is, and with which options
    columns.py    where a matrix's columns and turns lie in a rank's flat piece of it
    selected.py   the device's part: the selected columns, with a packed copy of their state
    turns.py      the host's part: the sums of the gradients, and the update of one turn
    background.py that part on a worker, for `overlap_step`
"""

from zeroimpl.optim.zenflow.updater import ZenFlowUpdater, updater_for

__all__ = ["ZenFlowUpdater", "updater_for"]

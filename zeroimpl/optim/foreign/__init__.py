"""Running other libraries' optimizers on shards, which is right only if they are element-wise.

elementwise.py     the check of an optimizer's `step` at start-up: start here
weight_edits.py    its other methods that change weights, such as a schedule-free `eval()`
trial.py           the two copies of the optimizer, whole and in pieces, that both compare
"""

"""Splitting the model itself across ranks. Each kind of parallelism is one package in here.

A kind finds its layers, gives their parameters placements, and once ZeRO has sharded them, makes
the layers compute with local tensors. Nothing below this package knows of the kinds: see
Note [Split parameters] and Note [Model collectives].

    splits.py             what a kind returns, and the one place that asks all kinds
    collectives.py        a collective of a split layer, which its ranks enter together
    replaced_forward.py   a split layer's forward, in the place of the module's own
    experts/              expert parallelism
    sequence/             sequence parallelism
"""

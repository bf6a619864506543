"""Where gradients are stored, and how a script reads and edits them. Start with `gradient.py`.

gradient.py    one unit's full buffer and gradient shard, which the reducer fills
access.py      `p.grad` on top of those shards
untrained.py   gradients of parameters that the engine's optimizer does not have
inner.py       gradients of a backward that runs inside a forward
"""

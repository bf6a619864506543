"""Parameters of which a rank computes with only a part, such as its own experts.

Note [Split parameters]
    A kind of parallelism gives some parameters a `Placement`, which says what part of the whole
    tensor each rank of a group computes with: its *local tensor*. Two units then share one shard:

                   its parameters                  gathered over              gathered
        SplitUnit  the model's own, whole          all ranks with a shard     only on demand
        LocalUnit  the local tensors               ranks with the same ones   as the stage says

    The model keeps the parameter with its whole shape, released as at stage 3. The optimizer, the
    norm, the accessors and checkpoints know only the `SplitUnit`, whose pieces are ranges of the
    whole tensors. So they see the unsplit model, and never ask what has split it. Only the layer
    computes with the local tensors, and their gradients are reduced over the same ranks that gather
    them.

    Here are four experts a to d, with two parameters, split two ways on four ranks:

        whole                | a1 b1 c1 d1 | a2 b2 c2 d2 |
        local, ranks 0, 2    | a1 b1   a2 b2 |       rank 0's shard is a1 b1, and rank 2's a2 b2
        local, ranks 1, 3    | c1 d1   c2 d2 |       rank 1's shard is c1 d1, and rank 3's c2 d2

    A local tensor's gradient already has the terms of all ranks of its group, whose tokens it has
    computed. So its sum over the shard group covers each rank's loss once, and has the same divisor
    as any other gradient.

Read it in this order:

    placement.py   where the local tensors and the pieces lie in the whole
    plan.py        the units of split parameters
    unit.py        `SplitUnit` and `LocalUnit`, and `local_tensors`, by which a layer uses them
    gradient.py    `SplitGradient`, and gradients that have the whole shape
    no_weight.py   the backward that a rank runs only for its peers
    edits.py       checking the edits that a layer makes to its local tensors
    guard.py       the error for `autograd.grad` with respect to a split parameter
    handover.py    how a new unit gets its values
"""

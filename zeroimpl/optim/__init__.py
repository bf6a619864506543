"""The optimizer step on sharded state. Start with `step.py`.

    step.py               `Stepper`: the step's beginning, the update of each unit, and its end
    tiles.py              the pipeline that reads, updates and writes shards a tile at a time
    updaters.py           `Updater`: the interface between the step and an optimizer's arithmetic
    optimizers/           the updaters of Adam, Lion, Adagrad, SGD, LAMB, Muon and `PieceOptimizer`
    onebit/, local.py     the optimizers that compress their communication
    foreign/              checking that another library's optimizer can run on flat pieces
    piece_calls.py        calling such an optimizer's own methods on the pieces
    state.py              optimizer state as shards; `state_views.py` has what the script sees
    groups.py             parameter groups, and parameters that become trainable
    sharded_optimizer.py  `engine.optimizer`
    factory.py            building an optimizer and a scheduler, and choosing the updater

The step also uses `norm.py`, `loss_scale.py` and `ties.py`. The engine uses
`accumulation.py` and `lr_schedules.py`.

An element-wise optimizer needs no code here, and one that needs sums over whole parameters can be a
`PieceOptimizer`. Any other needs an `Updater` subclass in `optimizers/`, listed in `factory.py`.
"""

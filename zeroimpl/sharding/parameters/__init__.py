"""What a user's `Parameter` becomes while an engine has it, and how it still acts as a plain one.

A training step needs little of this package. Most of it serves scripts that use a weight or a
gradient at other times. Start with `classes.py` and `on_demand.py`.

    info.py                how a parameter finds its unit
    classes.py             the classes that a parameter takes on, with `.data` and `.grad`
    on_demand.py           gathering a weight that is used outside the call of its module
    placeholder.py         the tensor without memory that a sharded parameter points at
    metadata.py            the operations that need no gather
    deferred_gradient.py   the tensor that `p.grad` returns
    aliasing.py            parameters that share memory when they are sharded
    merging.py             exact unmerging of adapters
    ds_attributes.py       DeepSpeed's `ds_id`, `ds_tensor` and the like
    raw.py                 access to a tensor that bypasses all of the above
"""

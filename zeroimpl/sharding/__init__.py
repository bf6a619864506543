"""ZeRO itself: dividing a model into units, gathering their weights, and reducing their gradients.

A *unit* is a set of parameters that share one flat buffer, like an FSDP parameter group. Each rank
owns one equal slice of it, its *shard*. To follow a training step, start with `hooks.py`.

    Before training
        model_plan.py      checks a model, and turns the config into a policy for `plan.py`
        plan.py            divides the module tree into units
        layout.py          where each parameter lies in a unit's buffer
        precision.py       the dtypes of weights and gradients
        adapters/          quantized weights, as plain tensors
        extensions.py      the choices that a user can replace
    A unit, as four layers of one class
        shards.py          what a rank always keeps
        binding.py         the full buffer, and what points into it
        edits.py           writing the buffer's edits back to the shard
        unit.py            gathering and releasing
        encodings/         its subclasses for weights that travel in 8 bits
        unit_table.py      the units by number, and those that stand in for others
    A step
        runtime.py         the owner of all that is below
        accumulator.py     its base, which runs the backwards of a step
        hooks.py           where PyTorch calls in, by means of `call_scope.py`
        hooked_modules.py  which modules have those hooks
        gatherer.py        which units are in memory, within the limits of `budget.py`
        saved_weights.py   gathering again in backward
        reducer.py         from autograd's gradients to the shards in `gradients/`
    Around a step
        parameters/        weights and gradients as a script sees them
        edit_watch.py      edits that torch does not record
        edit_check.py      whether all ranks have edited the weights alike
        compiled.py        `torch.compile`
        offloading.py      `offload_states`
"""

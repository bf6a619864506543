"""`ZeroEngine`, the object that a training script holds.

    engine.py             forward, backward and step, and the other calls of a training loop
    startup.py            checks the arguments on all ranks, plans, and shards the model
    ranks.py              finds the ranks, from a process group, a device mesh or an `mpu`
    validation.py         finds all the problems of a config at once
    base.py               the state that the engine's groups of methods share. Those are in:
      checkpoints.py      saving and loading
      deepspeed_api.py    what DeepSpeed's scripts call on an engine
    weights.py, data.py   whole weights; the data loader
    forecast.py           predicts memory and traffic, by means of `simulation/`

It also hooks the model for its buffers (`buffers.py`), for `load_state_dict`
(`state_dict_hooks.py`), for parameters that are added later (`new_parameters.py`), and for one
optimisation on CPU ranks (`cpu_gradients.py`).

The engine counts micro-batches and connects the parts. `sharding.Runtime` does the sharding, and
`optim.Stepper` the update.
"""

"""`ZeroEngine`, the object that a training script holds.

    engine.py          forward, backward and step, and the other calls of a training loop
    startup.py         checks the arguments on all ranks, plans, and shards the model
    ranks.py           finds the ranks, from a process group, a device mesh or an `mpu`
    checkpoints.py     the engine's calls for saving and loading
    deepspeed_api.py   the getters and methods that DeepSpeed's scripts call on an engine

The engine counts micro-batches and connects the parts. `sharding.Runtime` does the sharding, and
`optim.Stepper` the update.
"""

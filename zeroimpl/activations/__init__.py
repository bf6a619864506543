"""Activation checkpointing. Torch does the recompute, and this package decides where inputs wait.

Start with `checkpoint.py`. `settings.py` finds the options of a call, and a `Checkpointer` applies
them. Its `ActivationStore` keeps copies of the inputs, in reused memory (`arena.py`) on the device
or the host, and perhaps split over the model-parallel ranks (`partition.py`).
"""

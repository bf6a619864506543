"""Predicting a job without running it.

models      a config or a count becomes a module on the meta device
recording   one micro-batch, run on tensors without values, becomes a `tape`
rehearsal   the engine's own coordinator and schedule follow the tape, and log their moves
ledger      what those moves cost in buffers and traffic, with given stores
rows        the plan, its footprint and the ledger become a row of the table
advice      which row to take, or what would make one fit
"""

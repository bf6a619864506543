"""Activation checkpointing: keep a function's inputs, and compute the rest again in backward.

These are the public names of `zeroimpl/activations`, as in `deepspeed.checkpointing`.
"""

from zeroimpl.activations.checkpoint import checkpoint, non_reentrant_checkpoint
from zeroimpl.activations.settings import configure, is_configured, reset

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]

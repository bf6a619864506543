"""Activation checkpointing. torch does the recompute, and this package keeps its inputs."""

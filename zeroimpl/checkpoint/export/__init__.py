"""Whole weights, out of a checkpoint or a running engine."""

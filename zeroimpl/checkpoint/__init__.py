"""Checkpoints: saving, loading into any layout, export, and import from DeepSpeed."""

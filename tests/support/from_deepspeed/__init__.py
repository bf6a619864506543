"""Checkpoints that real DeepSpeed wrote, and the training script that both engines run."""

"""The step: fused optimizers, loss scale and learning-rate schedules."""

"""`make gpu`: `plan` lists the cases, `suite` runs them, and `results` keeps and summarises them.

The races that it runs are in `benchmarks.training.gpu_races`.
"""

"""Training on several nodes: the subjects `cluster`, `convergence` and `planning`.

`slow_link` is the first of these. It times the `settings` on `two_nodes`, whose ranks run `rank`.
"""

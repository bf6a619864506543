"""Training on several nodes: the subjects `cluster`, `convergence` and `planning`.

`slow_link` is the first of these. It times the `settings` on `two_nodes`, whose ranks run `rank`.
"""


def __getattr__(name: str) -> object:
    """Forwards to `slow_link`, for the test that still imports these names from here."""
    if name not in ("Result", "table", "check_losses"):
        raise AttributeError(name)
    from benchmarks.cluster import slow_link

    return getattr(slow_link, name)

"""Forwards to `benchmarks.cluster.two_nodes`, for the tests that still import it from here."""

from benchmarks.cluster.two_nodes import *  # noqa: F403

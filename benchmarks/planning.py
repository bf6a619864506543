"""Forwards to `benchmarks.cluster.planning`, for the tests that still import it from here."""

from benchmarks.cluster.planning import *  # noqa: F403

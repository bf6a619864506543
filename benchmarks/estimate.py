"""Forwards to `benchmarks.tools.estimate`, for the tests that still import it from here."""

from benchmarks.tools.estimate import *  # noqa: F403

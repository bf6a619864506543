"""Forwards to `benchmarks.tools.drop_in`, for the tests that still import it from here."""

from benchmarks.tools.drop_in import *  # noqa: F403

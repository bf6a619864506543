"""Forwards to `benchmarks.harness.results`, for the tests that still import it from here."""

from benchmarks.harness.results import *  # noqa: F403

"""Forwards to `benchmarks.harness.notes`, for the tests that still import it from here."""

from benchmarks.harness.notes import *  # noqa: F403

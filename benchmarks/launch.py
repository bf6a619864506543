"""Forwards to `benchmarks.harness.launch`, for the tests that still import it from here."""

from benchmarks.harness.launch import *  # noqa: F403

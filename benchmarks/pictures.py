"""Forwards to `benchmarks.tools.screenshot`, for the tests that still import it from here."""

from benchmarks.tools.screenshot import *  # noqa: F403

"""Forwards to `benchmarks.gpu.plan`, for the tests that still import it from here."""

from benchmarks.gpu.plan import *  # noqa: F403

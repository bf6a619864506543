"""Forwards to `benchmarks.kernels.cuda`, for the tests that still import it from here."""

from benchmarks.kernels.cuda import *  # noqa: F403

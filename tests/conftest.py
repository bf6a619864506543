"""The suite compares CPU ranks with a CPU oracle, also on a machine that has GPUs.

Only `make gpu-test` lets it see them, for the tests in gpu/.
"""

import os

import pytest

if os.environ.get("ZEROIMPL_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

LONG = ("packaging", "two_nodes", "docs", "save_faults", "gpu_rehearsal", "course", "clients")
SLOW = (
    *("packaging", "two_nodes", "docs", "gpu_rehearsal", "course", "report_in_browser"),
    *("bench", "bench_races", "checkpoint_bench", "aio_sanitizers", "kernels_cuda_build"),
    *("aio_bench", "clients", "compile", "demo", "doctor", "init_memory", "kernels_build"),
    *("kernels_cuda", "leaving", "run", "tune", "self_test", "transformers", "watchdog"),
    *("fine_tuning", "random_models"),
)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Files with long tests start first, so that no worker ends the run alone."""
    items.sort(key=lambda item: _subject(item) not in LONG)
    for item in items:
        if _subject(item) in SLOW:
            item.add_marker(pytest.mark.slow)


def _subject(item):
    return item.path.stem.removeprefix("test_")

"""The suite compares CPU ranks with a CPU oracle, also on a machine that has GPUs.

Only `make gpu-test` lets it see them, for the tests in gpu/.
"""

import os

if os.environ.get("ZEROIMPL_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

LONG = ("packaging", "two_nodes", "docs", "save_faults", "gpu_rehearsal", "course", "clients")


def pytest_collection_modifyitems(items):
    """Files with long tests start first, so that no worker ends the run alone."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONG)

"""The tiers of the suite.

    unit/          one process, no ranks                            make test-unit
    distributed/   real CPU ranks against plain PyTorch             make test, with unit/
    integration/   launchers, clients, compilers, packaging, docs   make test-slow
    gpu/           a card, or the simulated one                     make gpu-test
    support/       oracles, models, scripts and data; on the tests' import path

The folders in a tier mirror the packages. communication/ stands for zeroimpl/distributed.
Only `make gpu-test` lets the tests see a machine's GPUs.
"""

import gc
import os

import pytest

if os.environ.get("ZEROIMPL_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# The cores are shared with other workers and their ranks, so an idle thread must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

LONG = ("packaging", "two_nodes", "docs", "save_faults", "gpu_rehearsal", "course", "clients")
LONG += ("self_test", "watchdog", "slurm", "tune")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Files with long tests start first, so that no worker ends the run alone."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONG)
    for item in items:
        if item.path.parents[1].name == "integration":
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each `gc.collect()` would walk all objects of torch and Transformers


@pytest.fixture
def fresh_ranks():
    """For a test that needs unused rank processes, or leaves them unusable."""
    from ranks import own_ranks

    with own_ranks():
        yield

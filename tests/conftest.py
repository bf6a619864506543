"""The suite compares CPU ranks with a CPU oracle, also on a machine that has GPUs.

Only `make gpu-test` lets it see them, for the tests in gpu/.
"""

import os

if os.environ.get("ZEROIMPL_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

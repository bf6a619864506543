"""The suite compares CPU ranks with a CPU oracle, also on a machine that has GPUs."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""

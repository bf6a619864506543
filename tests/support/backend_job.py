"""Train over a process group of any back end, and compare with plain PyTorch.

mpirun -n 4 python tests/support/backend_job.py mpi
"""

import sys
import tempfile
from unittest import mock

import clusters
import experts
import onebit_pair as onebit
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss
from oracle import Twins, adamw, config, sgd

from zeroimpl import ZeroEngine
from zeroimpl.distributed import control_group


def compare(stage, precision="fp32", zero=None):
    torch.manual_seed(0)
    twins = Twins(LanguageModel(layers=2), clusters.config(stage, zero or {}, precision), adamw)
    return twins.train(language_loss, steps=2)


def compare_quantized():
    """The codec rounds, so the result only has to be close to plain PyTorch's."""
    torch.manual_seed(0)
    twins = Twins(LanguageModel(), clusters.config(3, clusters.ZEROPP), sgd, tolerance=0.3)
    twins.train(language_loss, steps=1, check_gradients=False, check_weights=False)


def compare_compressed():
    for name in onebit.OPTIONS:
        torch.manual_seed(0)
        onebit.Pair(onebit.Branching(), onebit.settings_for(name)).train(7)


def resume(folder):
    twins = compare(3)
    twins.engine.save_checkpoint(folder, async_save=True)
    other = ZeroEngine(LanguageModel(layers=2), config(2), optimizer=adamw)
    other.load_checkpoint(folder)
    torch.testing.assert_close(other.full_state_dict(), twins.engine.full_state_dict())


def main(folder):
    """Call it on four ranks. Any use of gloo is an error."""
    with mock.patch.object(control_group, "connect_gloo", side_effect=AssertionError("gloo")):
        compare(0)
        compare(1, "fp16")
        compare(2, "bf16", clusters.HYBRID)
        compare(3, "bf16", clusters.HIERARCHICAL | clusters.SECONDARY)
        compare_quantized()
        compare_compressed()
        Twins(experts.mixture(1), experts.config(3, 2, "bf16")).train(experts.mixture_loss, steps=2)
        resume(folder)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        dist.broadcast_object_list(first := [scratch])
        main(first[0])
        dist.barrier()
    print(f"rank {dist.get_rank()} matches plain PyTorch over {dist.get_backend()}")

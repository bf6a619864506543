"""Ranks that srun or mpirun has started find each other, and train."""

import os

import pytest
import torch
from launching import OF_A_JOB, open_mpi, reserved_port, srun
from ranks import TIMEOUT, _context

import zeroimpl


def train_as_task(variables, rank):
    for name in [name for name in os.environ if name.startswith(OF_A_JOB)]:
        del os.environ[name]
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {"zero_optimization": {"stage": 3}, "gradient_clipping": 0}
    engine = zeroimpl.ZeroEngine(
        model, config, optimizer=lambda params: torch.optim.SGD(params, lr=1)
    )
    engine.backward(engine(torch.tensor([1.0 + rank])).sum())
    engine.step()
    assert (engine.global_rank, engine.local_rank, engine.world_size) == (rank, rank, 2)
    assert model.weight.item() == -1.5
    torch.distributed.barrier()


@pytest.mark.parametrize("starter", ["srun", "mpirun"])
def test_an_engine_finds_the_other_task(starter):
    with reserved_port() as port:
        tasks = []
        for rank in (0, 1):
            given = srun(rank, 2, rank, 0, "2") if starter == "srun" else open_mpi(rank, 2, rank, 2)
            given["MASTER_PORT"] = str(port)
            tasks.append(_context.Process(target=train_as_task, args=(given, rank), daemon=True))
            tasks[-1].start()
        for task in tasks:
            task.join(TIMEOUT)
            task.kill()
    assert [task.exitcode for task in tasks] == [0, 0]

"""Jobs of three ranks in which something goes wrong, for test_watchdog.py.

    python troubled_job.py FOLDER JOB...

Each job is a JSON object. Ranks are forked from this process, to share the import of torch, and
end as any script does, through the interpreter's shutdown. No launcher ends one for another.
FOLDER/NAME/ gets each rank's output and, last, `codes`: the exit codes, null where a rank hung.
"""

import gc
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import experts
import torch
import torch._dynamo
import torch.distributed as dist
from models import Block, square_loss, stack
from oracle import config, sgd
from simulated import simulated
from torch import nn

from zeroimpl import PeerError, ZeroEngine
from zeroimpl.device.memory import never_destroy
from zeroimpl.distributed import communicators
from zeroimpl.distributed.collectives import StockCollectives
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.distributed.cpu import peer_memory
from zeroimpl.distributed.hangs import watchdog
from zeroimpl.distributed.model_group import ModelGroup
from zeroimpl.schedule.passes import passes_for
from zeroimpl.sharding.parameters.on_demand import intercept_placeholders

RANKS = 3
JOBS_AT_ONCE = 5
DEADLINE = 90
LONG = 600
"""A timeout that is longer than any job may take."""
SHORT = 4


def build(model, collectives="auto"):
    own = {"timeout": LONG, "collectives": collectives}
    return ZeroEngine(model, config(3, own=own), optimizer=sgd)


def train(engine, steps):
    for step in range(steps):
        loss = square_loss(engine, dist.get_rank(), step)
        engine.backward(loss)
        engine.step()


def shorten_timeout(engine, seconds=SHORT):
    """Only after start-up, whose length depends on the machine's load."""
    engine.fence()
    passes_for(dist.group.WORLD, seconds).control.set_timeout(seconds)


# The jobs


def accident(rank, fate, victim, phase, collectives):
    def strike(*_):
        if fate == "raise":
            raise ValueError("a bad batch")
        os.kill(os.getpid(), signal.SIGKILL if fate == "kill" else signal.SIGSTOP)

    if collectives == "peer_memory":
        peer_memory.MIN_SLICE_BYTES, collectives = 0, "auto"
    model = stack()
    engine = build(model, collectives)
    train(engine, 2)
    if fate == "stop":
        shorten_timeout(engine)
    if rank == victim and phase == "forward":
        model[2].up.register_forward_hook(strike)
    if rank == victim and phase == "backward":
        model[2].up.register_forward_hook(lambda _, __, out: out.register_hook(strike) and None)
    try:
        train(engine, 2)
    finally:
        if phase == "backward":  # scripts end both ways
            dist.destroy_process_group()


def lone_weight(rank, fenced=False):
    model = stack()
    engine = build(model)
    shorten_timeout(engine, LONG if fenced else 2 * SHORT)
    if rank == 0:
        print(model[1].norm.weight.norm())
    if fenced:
        engine.fence()
    dist.barrier()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = self.blocks[0](x)
        if dist.get_rank() == 1:
            x = self.blocks[1](x)
        dist.all_reduce(torch.ones(1))
        return x


def collective_in_forward(rank):
    engine = build(Branches())
    shorten_timeout(engine)
    train(engine, 1)


def fewer_batches(rank, short, then_barrier=False):
    engine = build(stack())
    train(engine, 1)
    if then_barrier:
        shorten_timeout(engine)
    train(engine, 0 if rank == short else 1)
    if then_barrier:
        dist.barrier()  # after the loop


def slow(rank):
    """Rank 2 sleeps until rank 0 has logged its warning, and then all ranks continue."""
    engine = build(stack())
    shorten_timeout(engine, 5 * SHORT)
    while rank == 2 and "has waited" not in Path("0").read_text():
        time.sleep(0.2)
    train(engine, 1)


def subgroup(rank):
    dist.init_process_group("gloo")
    group = dist.new_group([1, 2])
    if rank > 0:
        engine = ZeroEngine(stack(), config(3), optimizer=sgd, process_group=group)
        if rank == 2:
            raise KeyError("labels")
        train(engine, 1)
    else:
        dist.recv(torch.zeros(1), 1)  # keeps the store up until rank 1 is gone


def no_engine(rank):
    dist.init_process_group("gloo")
    dist.all_reduce(torch.zeros(1))
    if rank == 2:
        dist.recv(torch.zeros(1), 0)  # until rank 0 is gone
    ZeroEngine(stack(), config(3, own={"timeout": SHORT}))


def tidy_up(rank, fate, victim):
    """Drop every reference to a group while its worker is stuck on a stopped peer."""
    dist.init_process_group("gloo")
    control = ControlGroup(dist.group.WORLD, LONG)
    control.exchange(None)
    control.set_timeout(SHORT)
    if rank == victim:
        os.kill(os.getpid(), signal.SIGSTOP)
    try:
        control.wait(dist.all_reduce(torch.zeros(1), async_op=True))
    except PeerError as error:
        print(error)
    del control
    dist.destroy_process_group()
    gc.collect()


def host_leaves_first(rank):
    train(build(stack()), 2)
    time.sleep(3 * rank)


def lingering(rank):
    """Rank 1 leaves, and the news must reach rank 2 through rank 0, which is busy."""
    engine = build(stack())
    train(engine, 1)
    if rank == 0:
        while "PeerError" not in Path("2").read_text():
            time.sleep(0.1)
    if rank == 2:
        engine.fence()


def stuck_in_teardown(rank):
    """Rank 1's `finally` destroys the group, which like NCCL's waits for the peers."""
    train(engine := build(stack()), 1)
    watchdog._MAX_QUIET_SECONDS = SHORT
    if rank == 1:
        dist.ProcessGroup.shutdown = lambda group: dist.barrier(group)
        dist.destroy_process_group()
    train(engine, 1)


# With experts, split three ways


def mixture_engine(offloads=False):
    zero = {"offload_optimizer": {"device": "cpu"}} if offloads else {}
    own = {"timeout": LONG, "overlap": {"update": True}} if offloads else {"timeout": LONG}
    settings = experts.config(1, ways=RANKS, own=own, zero=zero)
    engine = ZeroEngine(experts.mixture(2, experts=RANKS), settings, optimizer=sgd)
    train_mixture(engine)
    return engine


def train_mixture(engine):
    engine.backward(experts.mixture_loss(engine, dist.get_rank(), 0))
    engine.step()


def collective_inside_a_split_model(rank):
    def meet(*_):
        dist.barrier()  # inside the mixture

    engine = mixture_engine()
    engine.blocks[0 if rank != 1 else 1].register_forward_pre_hook(meet)
    train_mixture(engine)


def lone_rank_saves_last(rank, saver, destroys):
    """The others destroy the group before the save or after it, or only reach the end."""
    engine = mixture_engine(offloads=destroys == "never")
    expected = engine.full_state_dict() if destroys != "never" else None
    if destroys == "before":
        dist.destroy_process_group()
    if rank == saver:
        with torch.no_grad():
            assert experts.mixture_loss(engine, rank, 0).isfinite()
        torch.save(engine.module.state_dict(), "weights.pt")
        saved = torch.load("weights.pt")
        torch.testing.assert_close(saved, expected or engine.module.state_dict())
    if destroys == "after":
        dist.destroy_process_group()


def a_rank_leaves_a_split_job(rank, how):
    engine = mixture_engine()
    try:
        if rank == 1:
            raise SystemExit(3) if how == "exit" else ValueError("a bad batch")
        train_mixture(engine)
    finally:
        if how == "finally":
            dist.destroy_process_group()


def accident_in_a_split_layer(rank, fate):
    """Rank 1 dies or is interrupted between two exchanges, or has no memory for arriving tokens."""

    def strike(*_):
        if fate == "memory":
            raise torch.OutOfMemoryError
        os.kill(os.getpid(), signal.SIGKILL if fate == "kill" else signal.SIGINT)
        time.sleep(LONG)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    engine = mixture_engine()
    if rank == 1 and fate == "memory":
        ModelGroup.all_to_all = strike
    elif rank == 1:
        engine.blocks[1].experts.act_fn.forward = strike
    train_mixture(engine)


# On the simulated GPU, which lasts until the process ends


def on_nccl():
    never_destroy(simulation := simulated())
    communicators._ABORT_SECONDS = SHORT
    return simulation.__enter__()


def nccl_caught_error(rank, victim):
    """As Hydra and `torch.multiprocessing.spawn` end, which leaves no `sys.last_value`."""
    on_nccl()
    train(engine := build(stack()), 2)
    if rank == victim:
        sys.exit(1)
    train(engine, 1)


def nccl_stuck_device(rank):
    on_nccl()
    watchdog._MAX_STUCK_SECONDS = SHORT
    train(engine := build(model := stack()), 2)
    if rank == 1:
        model[1].up.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    train(engine, 1)


def nccl_stuck_communicators(rank):
    device = on_nccl().device
    control = build(stack(1))._parts.runtime.passes.control
    group, buffers = (
        StockCollectives(control, device),
        [device.zeros(6, torch.float32) for _ in "ab"],
    )
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    never_destroy([group.all_gather(buffers[0]), group.all_reduce(buffers[1]), buffers])
    control.exchange(None)


def nccl_clean_exit(rank):
    """The others leave with the last step's gather in flight, and rank 0 goes on for a while."""
    on_nccl()
    train(engine := ZeroEngine(stack(), config(1, own={"timeout": LONG}), optimizer=sgd), 2)
    if rank == 0:
        time.sleep(2 * SHORT)
        assert all(param.isfinite().all() for param in engine.module.parameters())


# Running them


def become_rank(rank, port, folder, job):
    os.chdir(folder)
    output = os.open(str(rank), os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    globals()[job["body"]](rank, **job["arguments"])
    sys.exit()


def supervise(folder, job):
    """Fork a job's ranks, and note how they end."""
    folder.mkdir()
    reservation = socket.socket()  # Bound but not listening, it keeps others off the port.
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    running, codes = {}, [None] * RANKS
    for rank in range(RANKS):
        (folder / str(rank)).touch()
        running[rank] = os.fork() or become_rank(rank, reservation.getsockname()[1], folder, job)
    stopped = {job["arguments"]["victim"]} if job["arguments"].get("fate") == "stop" else set()
    deadline = time.monotonic() + DEADLINE
    while running.keys() - stopped and time.monotonic() < deadline:
        time.sleep(0.1)
        for rank, pid in list(running.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                codes[rank] = os.waitstatus_to_exitcode(status)
                del running[rank]
    for pid in running.values():
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    (folder / "codes.new").write_text(json.dumps(codes))
    (folder / "codes.new").rename(folder / "codes")
    os._exit(0)


def main(folder, *jobs):
    intercept_placeholders()  # in a fork it would copy the pages of all of torch's operators
    gc.freeze()  # or each rank would copy all of torch's objects, to collect them at exit
    for started, job in enumerate(map(json.loads, jobs)):
        if started >= JOBS_AT_ONCE:
            os.wait()
        if os.fork() == 0:
            supervise(Path(folder, job["name"]), job)
    for _ in jobs[:JOBS_AT_ONCE]:
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])

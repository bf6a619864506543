"""A forked child, such as a DataLoader worker, gets no pinned memory and is safe without it."""

import subprocess
import sys

import pytest
import torch
from forking import in_child
from models import square_loss, stack
from oracle import Twins, adamw, config
from ranks import on_ranks
from simulated import DeviceFault, simulated
from stores import offloaded

from zeroimpl.device.host import Host
from zeroimpl.sharding.parameters.info import param_info


def raises_in_child(function, message):
    def expect():
        with pytest.raises(Exception, match=message):
            function()

    in_child(expect)


@on_ranks(1)
def test_the_simulated_gpu_fails_a_fork_that_copies_pinned_memory():
    with pytest.raises(DeviceFault, match="fork copies 64 bytes"), simulated() as simulator:
        tensor = Host(simulator.device, pinned=False).zeros(64, torch.uint8)
        simulator.device.pin(tensor.data_ptr(), tensor.nbytes)
        raises_in_child(simulator.device.drain, "CUDA cannot be used")


@pytest.mark.parametrize("store", ["host", "nvme"])
@on_ranks(2)
def test_training_with_a_fork_before_each_step(store, tmp_path):
    """Between them, the cases pin weights, gradients, staging and the buffers of a save."""
    with simulated() as simulator:
        twins = Twins(stack(2), offloaded(config(3, "bf16"), store), adamw)
        weights = param_info(twins.model[0].up.weight).unit.shard
        for _ in range(2):
            twins.train(square_loss, steps=1)
            twins.engine.save_checkpoint(tmp_path, async_save=True)
            twins.engine.wait_for_checkpoint()
            assert simulator.memory.bytes("pinned") > 0
            raises_in_child(weights.peek, "does not inherit")


@on_ranks(1)
def test_offloaded_optimizer_state_raises_in_a_child():
    def read_all():
        state = next(iter(twins.engine.optimizer.state.values()))
        for tensor in (state["exp_avg"], saved["state"][0]["exp_avg"], saved["masters"][0]):
            for use in (torch.sum, torch.Tensor.tolist, repr, lambda t: t.data):
                with pytest.raises(RuntimeError, match="does not inherit"):
                    use(tensor)

    with simulated():
        twins = Twins(stack(1), config(3, "bf16"), adamw).train(square_loss, steps=1)
        twins.engine.offload_states()
        saved = twins.engine.optimizer.state_dict()
        in_child(read_all)
        twins.train(square_loss, steps=1)


@pytest.mark.parametrize("pinned", [True, False])
@on_ranks(1)
def test_a_child_frees_host_memory_without_cuda(pinned):
    with simulated() as simulator:
        held = [Host(simulator.device, pinned).zeros(64, torch.uint8)]
        in_child(held.clear)


@on_ranks(1)
def test_a_cpu_rank_s_child_still_reads_offloaded_state():
    twins = Twins(stack(1), offloaded(config(3), "host"), adamw).train(square_loss, steps=1)
    weight = twins.model[0].up.weight
    expected = weight.ds_tensor.tolist()
    in_child(lambda: torch.testing.assert_close(weight.ds_tensor.tolist(), expected))


REAL_MAPPING = """
import ctypes, gc, mmap, os, sys, torch
from zeroimpl.device.device import Device
from zeroimpl.device.host import Host

class Gpu(Device):
    is_host = False

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
tensor = Host(Gpu(torch.device("cpu")), pinned=True).zeros(2**22, torch.uint8).fill_(7)
address = ctypes.c_void_p(tensor.data_ptr())
if pid := os.fork():
    print(os.waitpid(pid, 0)[1], tensor.min().item())
    sys.exit()

# The child gets the very address for a mapping of its own, and uses it to the last.
flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
size, offset = ctypes.c_size_t(4096), ctypes.c_long(0)
own = libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, offset)
assert own == address.value, "the child has inherited the pinned memory"
ctypes.memmove(own, b"intact", 6)
libc.__cxa_atexit(libc.puts, address, None)
del tensor
gc.collect()
"""


def test_the_real_mapping_is_missing_in_a_child_which_never_unmaps_its_address():
    done = subprocess.run([sys.executable, "-c", REAL_MAPPING], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["intact", "0", "7"], "")

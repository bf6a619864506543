"""The simulated GPU finds what it is meant to find."""

import pytest
import torch
from simulated import DeviceFault, simulated

from zeroimpl.device.host import Host


def buffers(device, pinned=True):
    return Host(device, pinned).zeros(8, torch.float32).add_(1), device.empty(8, torch.float32)


def test_a_copy_arrives_only_when_it_is_joined():
    with simulated() as simulator:
        device = simulator.device
        host, target = buffers(device)
        copied = device.start_copy(target, host, device.inbound)
        assert target.numpy().view("uint8").min() == 255
        device.join(copied)
        assert target.sum() == 8


def read_before_the_join(device, host, target):
    device.start_copy(target, host, device.inbound)
    target.sum()


def host_writes_after_a_mere_join(device, host, target):
    device.join(device.start_copy(target, host, device.inbound))
    host.zero_()


def copy_without_a_fork(device, host, target):
    with device._driver.stream(device.outbound):
        host.copy_(target, non_blocking=True)


def two_streams_unordered(device, host, target):
    device.start_copy(target, host, device.inbound)
    device.start_copy(host, target, device.outbound)


def free_before_the_join(device, host, target):
    device.start_copy(device.empty(8, torch.float32), host, device.inbound)


def arithmetic_across_the_bus(device, host, target):
    target.add_(host)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (read_before_the_join, "device memory: aten.sum.* after a copy"),
        (host_writes_after_a_mere_join, "pinned memory: aten.zero_.* on the host"),
        (copy_without_a_fork, "device memory: a copy .* after aten.fill_"),
        (two_streams_unordered, "a copy on a side stream is not ordered after a copy"),
        (free_before_the_join, "freeing it"),
        (arithmetic_across_the_bus, "mixes host memory and device memory"),
    ],
)
def test_a_mistake_is_a_fault(mistake, message):
    with pytest.raises(DeviceFault, match=message), simulated() as simulator:
        mistake(simulator.device, *buffers(simulator.device))


@pytest.mark.parametrize("pinned", [True, False])
def test_only_pinned_memory_is_copied_without_the_host(pinned):
    with simulated() as simulator:
        device = simulator.device
        host, target = buffers(device, pinned)
        device.join(device.start_copy(target, host, device.inbound))
        assert simulator.streams.host_waits == (not pinned)


def test_freed_memory_is_poisoned():
    with simulated() as simulator:
        dangling = simulator.memory.alias(simulator.device.zeros(4, torch.float32))
    assert dangling.isnan().all()

"""Freeing the GPU for inference by moving tensors one at a time, as ms-swift's trainers do."""

import torch
from simulated import SimulatedCuda

from zeroimpl.device.choice import device_for_this_rank
from zeroimpl.device.host import Host
from zeroimpl.sharding.parameters.ds_attributes import LocalPiece
from zeroimpl.torch_private import is_intercepted


class Gpu:
    """Moves tensors between the host and this rank's GPU.

    To torch, both sides of the simulated one are "cpu", so there `Tensor.to` cannot do it.
    """

    def __init__(self):
        self._device = device_for_this_rank()
        self._simulated = isinstance(self._device, SimulatedCuda)

    def allocated(self):
        return self._device.memory().now

    def has(self, tensor):
        tensor.numel()  # which gives a parked view of optimizer state its memory again
        if self._simulated and is_intercepted(tensor):  # which has no memory to tell by
            return not (isinstance(tensor, LocalPiece) and tensor.info.unit.weights_store.on_host)
        if self._simulated:
            return self._device._memory.kind_of(tensor) == "device"
        return tensor.is_cuda

    def host_like(self, tensor):
        return self._like(tensor, Host(self._device, pinned=False))

    def to_host(self, tensor):
        if self._simulated:
            return self.host_like(tensor).copy_(tensor)
        return tensor.to("cpu", non_blocking=True)

    def to_gpu(self, tensor):
        if self._simulated and not self.has(tensor):
            return self._like(tensor, self._device).copy_(tensor)
        return tensor.to(self._device.where, non_blocking=True)

    def _like(self, tensor, memory):
        count = tensor.numel()  # one more, so that an empty tensor has a side too
        return memory.empty(count + 1, tensor.dtype)[:count].view(tensor.shape).data


def stored_weights(model):
    return (getattr(param, "ds_tensor", param) for param in model.parameters())


@torch.no_grad()
def offload_model(model, gpu):
    for weights in filter(gpu.has, stored_weights(model)):
        weights.data = gpu.to_host(weights.data)


@torch.no_grad()
def reload_model(model, gpu):
    for weights in stored_weights(model):
        weights.data = gpu.to_gpu(weights.data)


def state_tensors(optimizer):
    """Each with its dict, and the key under which its copy on the host is kept there."""
    return [
        (value, state, f"{key}_offload_buffer")
        for state in optimizer.state.values()
        for key, value in state.items()
        if torch.is_tensor(value)
    ]


def offload_optimizer(optimizer, gpu):
    for value, state, key in state_tensors(optimizer):
        if gpu.has(value):
            buffer = state.setdefault(key, gpu.host_like(value))
            value.data = buffer.copy_(value, non_blocking=True)


def reload_optimizer(optimizer, gpu):
    for value, state, key in state_tensors(optimizer):
        if key in state:
            value.data = gpu.to_gpu(state[key])


def train_with_rollouts(twins, loss, rounds=3):
    """Free the GPU before each step, twice, as when an evaluation follows a rollout.

    Nearly all of the weights and of the optimizer's state must leave it each time.
    """
    engine, gpu = twins.engine, Gpu()
    for _ in range(rounds):
        engine.empty_partition_cache()
        before, memory = gpu.allocated(), engine.memory()
        state = sum(t.nbytes for t, *_ in state_tensors(engine.optimizer) if gpu.has(t))
        weights = memory.weights * any(map(gpu.has, stored_weights(engine.module)))
        for _ in range(2):
            offload_model(engine.module, gpu)
            offload_optimizer(engine.optimizer, gpu)
            assert before - gpu.allocated() >= weights + state, (before, weights, state)
            reload_model(engine.module, gpu)
            reload_optimizer(engine.optimizer, gpu)
        twins.train(loss, steps=1)
        assert engine.memory().on_host == memory.on_host, "all is back on the GPU"
    for name, param in engine.module.named_parameters():
        expected = twins.plain.optimizer.state[twins.plain.masters[name]]
        assert set(engine.optimizer.state[param]) <= set(expected), "a copy has become state"

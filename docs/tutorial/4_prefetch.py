"""Chapter 4: the next block's weights travel while this block computes."""

from itertools import pairwise

import harness
import torch
import torch.distributed as dist
from toy import BLOCKS, N, P, adam


def flatten(params):
    """Move the parameters into one flat buffer, and their gradients into another."""
    numel = sum(param.numel() for param in params)  # 100,000
    numel += -numel % N  # 100,002: zeros at the end, so that it splits into N equal slices
    weights, grads, start = torch.zeros(numel), torch.zeros(numel), 0
    for param in params:
        stop = start + param.numel()
        param.data = weights[start:stop].view_as(param).copy_(param.data)
        param.grad = grads[start:stop].view_as(param)  # autograd adds to it in place
        start = stop
    return weights, grads


def free(buffer):
    """Take the memory from under a buffer and all of its views. They keep their shapes."""
    buffer.untyped_storage().resize_(0)


def allocate(buffer):
    """Give them memory again, with anything in it."""
    buffer.untyped_storage().resize_(buffer.nbytes)
    return buffer


class Unit:
    """One block's parameters, which travel together."""

    def __init__(self, block):
        self.params = list(block.parameters())
        self.weights, self.grads = flatten(self.params)  # [100,002] each
        dist.broadcast(self.weights, src=0)
        # What this rank updates.
        self.shard = self.weights.chunk(N)[dist.get_rank()].clone()  # [33,334]
        self.shard_grads = torch.zeros_like(self.shard)
        self.moments = torch.zeros(2, len(self.shard))
        self.previous = self.next = self.in_flight = None
        free(self.grads)
        free(self.weights)
        block.register_forward_pre_hook(self.before_forward)
        block.register_forward_hook(self.after_forward)
        for param in self.params:
            param.register_post_accumulate_grad_hook(self.after_gradient)

    def before_forward(self, block, inputs):
        self.gather(then=self.next)

    def after_forward(self, block, inputs, output):
        free(self.weights)
        if output.requires_grad:
            output.register_hook(self.before_backward)

    def before_backward(self, output_grad):
        self.gather(then=self.previous)
        allocate(self.grads).zero_()
        self.missing = len(self.params)

    def after_gradient(self, param):
        self.missing -= 1
        if self.missing == 0:
            self.reduce()
            free(self.grads)
            free(self.weights)

    def launch_gather(self):
        if self.in_flight is None:
            allocate(self.weights)
            self.in_flight = dist.all_gather(list(self.weights.chunk(N)), self.shard, async_op=True)

    def gather(self, then):
        self.launch_gather()  # only the first block of a pass still has to
        if then is not None:
            then.launch_gather()
        self.in_flight.wait()
        self.in_flight = None

    def reduce(self):
        dist.reduce_scatter(self.shard_grads, list(self.grads.chunk(N)))
        self.shard_grads /= N

    def update(self, step):
        adam(self.shard, self.shard_grads, self.moments, step)


class Trainer:
    def __init__(self, model):
        self.units = [Unit(block) for block in model.blocks]
        for earlier, later in pairwise(self.units):
            earlier.next, later.previous = later, earlier
        self.steps = 0

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.steps += 1
        for unit in self.units:
            unit.update(self.steps)


if __name__ == "__main__":
    harness.compare(
        Trainer,
        {"stage": 3},
        held=4 * P / N + 4 * P / N + 8 * P / N,  # weights, gradients, moments
        sent=3 * 4 * P * (N - 1) / N,
        collectives=3 * BLOCKS,
        ahead=2 * (BLOCKS - 1),
    )

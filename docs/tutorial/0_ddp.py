"""Chapter 0: every rank holds everything, and the ranks average their gradients."""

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


class Unit:
    """One block's parameters, which travel together."""

    def __init__(self, block):
        self.params = list(block.parameters())
        self.weights, self.grads = flatten(self.params)  # [100,002] each
        dist.broadcast(self.weights, src=0)
        # What this rank updates.
        self.shard = self.weights
        self.shard_grads = self.grads
        self.moments = torch.zeros(2, len(self.shard))

    def reduce(self):
        dist.all_reduce(self.grads)
        self.shard_grads /= N

    def update(self, step):
        adam(self.shard, self.shard_grads, self.moments, step)
        self.grads.zero_()


class Trainer:
    def __init__(self, model):
        self.units = [Unit(block) for block in model.blocks]
        self.steps = 0

    def backward(self, loss):
        loss.backward()
        for unit in self.units:
            unit.reduce()

    def step(self):
        self.steps += 1
        for unit in self.units:
            unit.update(self.steps)


if __name__ == "__main__":
    harness.compare(
        Trainer,
        {"stage": 0},
        held=4 * P + 4 * P + 8 * P,  # weights, gradients, moments
        sent=2 * 4 * P * (N - 1) / N,
        collectives=BLOCKS,
    )

"""Chapter 1: each rank updates one slice of the weights, and has Adam's moments for that alone."""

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
        self.shard = self.weights.chunk(N)[dist.get_rank()]  # [33,334]
        self.shard_grads = self.grads.chunk(N)[dist.get_rank()]
        self.moments = torch.zeros(2, len(self.shard))

    def gather(self):
        dist.all_gather(list(self.weights.chunk(N)), self.shard)

    def reduce(self):
        dist.reduce_scatter(self.shard_grads, list(self.grads.chunk(N)))
        self.shard_grads /= N

    def update(self, step):
        adam(self.shard, self.shard_grads, self.moments, step)
        self.grads.zero_()
        self.gather()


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
        {"stage": 1},
        held=4 * P + 4 * P + 8 * P / N,  # weights, gradients, moments
        sent=2 * 4 * P * (N - 1) / N,
        collectives=2 * BLOCKS,
    )

"""1-bit Adam, 0/1 Adam and 1-bit LAMB for one flat weight, with all ranks in one process."""

import itertools
import math

import torch


class Channel:
    """The compressed all-reduce, with an error for each worker and one for the servers."""

    def __init__(self, weight, ranks):
        self.errors = [torch.zeros_like(weight) for _ in range(ranks + 1)]
        self.row = 8 * math.ceil(len(weight) / ranks / 8)

    def compress(self, who, values, live):
        wanted, said = values + self.errors[who], torch.zeros_like(values)
        for start in range(0, len(values), self.row):
            where = start + live[start : start + self.row].nonzero().flatten()
            scale = wanted[where].square().mean().sqrt()
            said[where] = torch.where(wanted[where] < 0, -scale, scale)
        self.errors[who] = (wanted - said) * live
        return said

    def mean(self, values, live):
        said = [self.compress(rank, one, live) for rank, one in enumerate(values)]
        return self.compress(-1, sum(said) / len(said), live)


class OneBitAdam:
    def __init__(self, weight, ranks, **options):
        vars(self).update({"eps": 1e-8, "weight_decay": 0, "bias_correction": True} | options)
        self.x, self.m, self.v = weight.clone(), torch.zeros_like(weight), torch.zeros_like(weight)
        self.channel, self.t, self.samples = Channel(weight, ranks), 0, 0

    def weight(self, rank):
        return self.x

    def bias(self, beta, count):
        return 1 - beta**count if self.bias_correction else 1

    def root(self):
        return (self.v / self.bias(self.betas[1], self.samples)).sqrt() + self.eps

    def exact_moments(self, grads):
        (b1, b2), mean = self.betas, sum(grads) / len(grads)
        self.m, self.v = b1 * self.m + (1 - b1) * mean, b2 * self.v + (1 - b2) * mean**2
        self.samples += 1

    def compressed_momentum(self, grads):
        b1 = self.betas[0]
        self.m = self.channel.mean([b1 * self.m + (1 - b1) * g for g in grads], self.v > 0)

    def move(self, lr):
        update = self.m / self.bias(self.betas[0], self.t) / self.root()
        self.x = self.x - lr * (update + self.weight_decay * self.x)

    def step(self, grads, lr):
        self.t += 1
        (self.exact_moments if self.t <= self.freeze_step else self.compressed_momentum)(grads)
        self.move(lr)


class ZeroOneAdam(OneBitAdam):
    """`x` is where the ranks last agreed, and `u` how far each has come since."""

    u = None

    def weight(self, rank):
        return self.x if self.u is None else self.x - self.u[rank] / self.root()

    def step(self, grads, lr):
        self.t += 1
        gaps = (2 ** (j // self.var_update_scaler) for j in range(self.t))
        if self.t <= self.var_freeze_step and self.t in itertools.accumulate(gaps):
            self.exact_moments(grads)
            self.move(lr)
            return
        if self.u is None:
            self.u, self.own, self.rates = [0] * len(grads), [self.m] * len(grads), []
        b1 = self.betas[0]
        self.rates.append(lr / self.bias(b1, self.t))
        for rank, grad in enumerate(grads):
            self.own[rank] = (b1 * self.own[rank] + (1 - b1) * grad) * (self.v > 0)
            self.u[rank] = self.u[rank] + self.rates[-1] * self.own[rank]
        self.x = self.x * (1 - lr * self.weight_decay)
        doublings = len(range(self.var_freeze_step, self.t, self.local_step_scaler)[1:])
        if len(self.rates) >= min(2**doublings, self.local_step_clipper):
            self.synchronize()

    def synchronize(self):
        if self.u is not None:
            mean = self.channel.mean(self.u, self.v > 0)
            self.x, self.m, self.u = self.x - mean / self.root(), mean / sum(self.rates), None


class OneBitLamb(OneBitAdam):
    factor = 1

    def step(self, grads, lr):
        self.t += 1
        (b1, b2), before = self.betas, self.m
        warm = self.t <= self.freeze_step
        (self.exact_moments if warm else self.compressed_momentum)(grads)
        update = self.m / (self.v.sqrt() + self.eps) + self.weight_decay * self.x
        if warm:
            coeff = 1
            if self.x.any() and update.any():
                coeff = min(max(self.x.norm() / update.norm(), self.min_coeff), self.max_coeff)
            if self.t == 1:
                self.average = coeff if self.bias_correction else 0
            self.average = self.coeff_beta * self.average + (1 - self.coeff_beta) * coeff
            self.fresh = self.v
        else:
            self.fresh = b2 * self.fresh + (1 - b2) * ((self.m - b1 * before) / (1 - b1)) ** 2
            ratios = self.root() / ((self.fresh / self.bias(b2, self.t)).sqrt() + self.eps)
            wanted = min(max(ratios[self.v > 0].max(), self.factor_min), self.factor_max)
            most = self.factor * self.factor_threshold
            self.factor = self.factor + min(max(wanted - self.factor, -most), most)
            coeff = self.factor * self.average
        rate = lr * math.sqrt(self.bias(b2, self.t)) / self.bias(b1, self.t)
        self.x = self.x - rate * coeff * update

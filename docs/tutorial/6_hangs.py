"""Chapter 6: ranks that skip different blocks break chapter 3's trainer. Voting repairs it."""

import functools
import importlib
from datetime import timedelta

import harness
import torch
import torch.distributed as dist
import toy
from toy import BLOCKS, N, P

from zeroimpl import testing

stage3 = importlib.import_module("3_weights")
EACH_SKIPS_ANOTHER = functools.partial(toy.loss, skips={0: 1, 1: 2, 2: 3})  # rank: block
ONE_SKIPS = functools.partial(toy.loss, skips={0: 2})


class Unit(stage3.Unit):
    """Its hooks no longer launch collectives. They tell the trainer what they need."""

    def __init__(self, block, number, trainer):
        super().__init__(block)
        self.gather = functools.partial(trainer.need, ("gather", number))
        self.reduce = functools.partial(trainer.need, ("reduce", number))

    def launch(self, collective, wanted, group=None):
        """A rank that has not asked still gives its shard to a gather, and zeros to a sum."""
        if collective == "gather":
            full = stage3.allocate(self.weights) if wanted else torch.empty(len(self.weights))
            dist.all_gather(list(full.chunk(N)), self.shard, group)
        else:
            full = self.grads if wanted else torch.zeros(len(self.grads))
            summed = torch.empty_like(self.shard)
            dist.reduce_scatter(summed, list(full.chunk(N)), group=group)
            self.shard_grads += summed / N  # ranks may ask for this unit at different times

    def update(self, step):
        super().update(step)
        self.shard_grads.zero_()


class Trusting(stage3.Trainer):
    """Launches whatever this rank needs, as in chapter 3, and keeps a log."""

    def __init__(self, model, log=None, group=None):
        self.units = [Unit(block, number, self) for number, block in enumerate(model.blocks)]
        self.steps, self.log, self.group = 0, log, group

    def need(self, entry):
        collective, number = entry
        self.log.append(f"{collective[0].upper()}{number}")
        self.units[number].launch(collective, wanted=True, group=self.group)


class Voting(Trusting):
    """Launches whatever any rank needs, in an order that all ranks work out alike."""

    def need(self, entry):
        ballots = [None] * N
        dist.all_gather_object(ballots, entry)  # [("gather", 3), ("gather", 2), ("gather", 2)]
        for collective, number in sorted(set(ballots) - {None}):
            self.units[number].launch(collective, wanted=(collective, number) == entry)
        return any(ballots)

    def backward(self, loss):
        loss.backward()
        while self.need(None):  # this rank is done, and serves until all are
            pass


def pair_wrongly():
    log = []
    _, mistakes = harness.train_naive(functools.partial(Trusting, log=log), EACH_SKIPS_ANOTHER)
    wrong = sum(mistake.startswith("step 0: the weights") for mistake in mistakes)
    first_step = log[: len(log) // harness.STEPS]
    return f"{' '.join(first_step)}  no error; {wrong} of {BLOCKS} shards are wrong"


def hang():
    """The collectives have a group of their own, since a timeout leaves it unusable."""
    dist.barrier()
    log, group = [], dist.new_group(timeout=timedelta(seconds=5))
    try:
        harness.train_naive(functools.partial(Trusting, log=log, group=group), ONE_SKIPS)
        outcome = "finished"
    except RuntimeError:
        outcome = "stuck until the timeout"
    dist.barrier()
    dist.destroy_process_group(group)
    return f"{' '.join(log)}  {outcome}"


def experiments():
    failures = pair_wrongly(), hang()
    cures = [harness.both(Voting, {"stage": 3}, loss) for loss in (EACH_SKIPS_ANOTHER, ONE_SKIPS)]
    return failures, cures


if __name__ == "__main__":
    results = testing.run(experiments, N)
    for number, title in enumerate(["Ranks 0, 1, 2 skip blocks 1, 2, 3:", "Rank 0 skips block 2:"]):
        print(title)
        for rank, (failures, _) in enumerate(results):
            print(f"  rank {rank}  {failures[number]}")
    print("With votes, and in zeroimpl, both equal plain PyTorch. A step of the second on rank 0:")
    in_step = {"held": 16 * P / N, "sent": 3 * 4 * P * (N - 1) / N, "collectives": 3 * BLOCKS}
    _, cures = results[0]
    print(harness.table(in_step, *cures[1]))

"""A DeepSpeed script that finds its own place in the engine's loader after a load.

It takes a folder, the step to stop and save at, and its way to find the place.
"""

import sys
from itertools import count, islice

import deepspeed
import torch

folder, stop, way = sys.argv[1], int(sys.argv[2]), sys.argv[3]
config = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    "zero_optimization": {"stage": 2},
}
if way == "asks the engine":
    config["checkpoint"] = {"resume_loaders": True}
torch.manual_seed(0)
rows = torch.randn(15, 3)
model, _, loader, _ = deepspeed.initialize(
    model=torch.nn.Linear(3, 3),
    config=config,
    training_data=None if way == "skips all used batches" else rows,
)
model.load_checkpoint(folder)
loader = loader or model.deepspeed_io(rows)


def batches(done):
    if way == "skips all used batches":
        yield from islice(deepspeed.utils.RepeatingLoader(loader), done, None)
    first_epoch, used = divmod(done, len(loader))
    for epoch in count(first_epoch):
        if way == "sets the epoch":
            loader.data_sampler.set_epoch(epoch)
        skips = epoch == first_epoch and way != "asks the engine"
        yield from islice(loader, used if skips else 0, None)


history = []
for batch in islice(batches(model.global_steps), stop - model.global_steps):
    history.append(batch.tolist())
    model.backward(model(batch).square().mean())
    model.step()
model.save_checkpoint(folder)

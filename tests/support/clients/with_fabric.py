"""An ordinary Fabric loop. It takes a stage, or 0 for no DeepSpeed; see with_lightning.py."""

import argparse
from unittest import mock

import lightning
import torch
from lightning.fabric import strategies

parser = argparse.ArgumentParser()
parser.add_argument("stage", type=int)
parser.add_argument("--save")
parser.add_argument("--resume")
options = parser.parse_args()

strategy, ranks = "auto", 1
if options.stage:
    mock.patch.object(strategies.deepspeed, "CUDAAccelerator", object).start()
    mock.patch.object(strategies.deepspeed, "_validate_device_index_selection").start()
    strategy, ranks = strategies.DeepSpeedStrategy(stage=options.stage), 2
fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=ranks)
fabric.launch()

torch.manual_seed(0)
with fabric.init_module():
    net = torch.nn.Sequential(*(torch.nn.Linear(7, 7) for _ in range(3)))
net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), lr=0.05, eps=1e-3))
state = {"model": net, "optimizer": optimizer, "done": 0}
if options.resume:
    fabric.load(options.resume, state)

history = []
for batch in torch.randn(4, 4, 7, generator=torch.Generator().manual_seed(1))[state["done"] :]:
    mine = batch[fabric.global_rank :: ranks]
    loss = (net(mine) - mine).square().mean() / 10  # small enough that nothing is clipped
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    history.append({"loss": fabric.all_reduce(loss.detach()).item()})
    state["done"] += 1
    if options.save and state["done"] == 2:
        fabric.save(options.save, state)
model = fabric.strategy.model if options.stage else net

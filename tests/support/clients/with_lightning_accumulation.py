"""Lightning accumulates three batches for SGD, whose weights show any wrong scale or lost batch.

It takes a stage, or 0 for no DeepSpeed; see with_lightning.py. An epoch has five batches.
"""

import argparse
from unittest import mock

import lightning
import torch

parser = argparse.ArgumentParser()
parser.add_argument("stage", type=int)
parser.add_argument("loop", choices=["automatic", "unmanaged", "manual", "fabric"])
options = parser.parse_args()
history = []


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = options.loop != "manual"
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(*(torch.nn.Linear(7, 7) for _ in range(3)))

    def forward(self, batch):
        return (self.net(batch) - batch).square().mean()

    def training_step(self, batch, index):
        history.append({"step": self.global_step})
        if self.automatic_optimization:
            return self(batch)
        self.manual_backward(self(batch) / 3)
        if index % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


strategy, ranks = "auto", 1
if options.stage:
    strategies = (lightning.fabric if options.loop == "fabric" else lightning.pytorch).strategies
    mock.patch.object(strategies.deepspeed, "CUDAAccelerator", object).start()
    mock.patch.object(strategies.deepspeed, "_validate_device_index_selection").start()
    strategy, ranks = strategies.DeepSpeedStrategy(stage=options.stage), 2
    strategy.config["managed_gradient_accumulation"] = options.loop != "unmanaged"

rows, model = torch.randn(20, 7, generator=torch.Generator().manual_seed(1)), Model()
if options.loop == "fabric":
    runner = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=ranks)
    runner.launch()
    net, optimizer = runner.setup(model, torch.optim.SGD(model.parameters(), lr=0.3))
    for index, batch in enumerate(2 * rows[runner.global_rank :: ranks].split(4 // ranks)):
        runner.backward(net(batch) / 3)
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
else:
    runner = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=ranks,
        max_epochs=3,
        accumulate_grad_batches=1 if options.loop == "manual" else 3,
        use_distributed_sampler=False,
        barebones=True,
    )
    runner.fit(model, torch.utils.data.DataLoader(rows[runner.global_rank :: ranks], 4 // ranks))
if options.stage:
    model = runner.strategy.model

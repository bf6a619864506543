"""An ordinary Lightning script: fit, then validate. It takes a stage, or 0 for no DeepSpeed.

Lightning's strategy insists on CUDA devices, so those two checks are taken out.
"""

import argparse
from unittest import mock

import lightning
import torch
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

parser = argparse.ArgumentParser()
parser.add_argument("stage", type=int)
parser.add_argument("--offload", action="store_true")
parser.add_argument("--save", help="a folder for each epoch's checkpoint, and for whole.ckpt")
parser.add_argument("--resume")
options = parser.parse_args()
history = []


class Model(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()

    def configure_model(self):
        if "net" not in self._modules:
            torch.manual_seed(0)
            layers = (torch.nn.Linear(self.hparams.width, self.hparams.width) for _ in range(3))
            self.net = torch.nn.Sequential(*layers, torch.nn.Tanh())

    def training_step(self, batch):
        loss = (self.net(batch) - batch).square().mean()
        history.append({"loss": self.all_gather(loss).mean().item()})
        return loss

    def validation_step(self, batch):
        self.log("eval_loss", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


strategy, ranks = "auto", 1
if options.stage:
    mock.patch.object(strategies.deepspeed, "CUDAAccelerator", object).start()
    mock.patch.object(strategies.deepspeed, "_validate_device_index_selection").start()
    offload = dict.fromkeys(("offload_optimizer", "offload_parameters"), options.offload)
    strategy, ranks = strategies.DeepSpeedStrategy(stage=options.stage, **offload), 2

rows = torch.randn(16, 7, generator=torch.Generator().manual_seed(1))
fitter = lightning.Trainer(
    accelerator="cpu",
    strategy=strategy,
    devices=ranks,
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=0.2,
    use_distributed_sampler=False,
    logger=False,
    callbacks=callbacks.ModelCheckpoint(options.save, "{epoch}", save_top_k=-1),
    enable_progress_bar=False,
)
loader = torch.utils.data.DataLoader(rows[fitter.global_rank :: ranks], 4 // ranks)
fitter.fit(module := Model(width=7), loader, ckpt_path=options.resume)
history += fitter.validate(module, loader, verbose=False)
model = fitter.strategy.model
if options.save and fitter.is_global_zero:
    last = fitter.checkpoint_callback.best_model_path
    convert_zero_checkpoint_to_fp32_state_dict(last, f"{options.save}/whole.ckpt")

"""A loop written for DeepSpeed's own API. It takes a stage."""

import sys

import deepspeed
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.utils import safe_get_full_grad
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

deepspeed.init_distributed()
rank, ranks = deepspeed.comm.get_rank(), deepspeed.comm.get_world_size()
config = {"train_batch_size": 4, "zero_optimization": {"stage": int(sys.argv[1])}}

torch.manual_seed(0)
with deepspeed.zero.Init(config_dict_or_path=config, enabled=sys.argv[1] == "3"):
    net = torch.nn.Sequential(torch.nn.Linear(7, 7), torch.nn.Tanh(), torch.nn.Linear(7, 7))
optimizer = FusedAdam(net.parameters(), 0.05, eps=1e-3)
model, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)


@torch.compile(backend="eager")
def distance(a, b):
    return torch.nn.functional.mse_loss(a, b)


history = []
for batch in torch.randn(3, 4, 7, generator=torch.Generator().manual_seed(1)):
    mine = batch[rank::ranks]
    model.backward(loss := distance(model(mine), mine))
    gradient = safe_get_full_grad(net[0].weight).norm().item()
    model.step()
    deepspeed.comm.all_reduce(loss := loss.detach() / ranks)
    history.append({"loss": loss.item(), "grad_norm": gradient})
model.save_checkpoint("saved")
history.append({"saved": get_fp32_state_dict_from_zero_checkpoint("saved")})

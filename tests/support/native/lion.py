"""Lion in plain torch operations, which shares no code with the kernel."""

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas, weight_decay):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for param in (param for param in group["params"] if param.grad is not None):
                momentum = self.state[param].setdefault("exp_avg", torch.zeros_like(param))
                direction = torch.lerp(param.grad, momentum, beta1).sign()
                param -= group["lr"] * (direction + group["weight_decay"] * param)
                momentum.lerp_(param.grad, 1 - beta2)

"""Those of torch's optimizers whose result the one-pass kernel gives, with their own state keys."""

from collections.abc import Mapping
from typing import Any

import torch

from zeroimpl.kernels import AdagradSettings, SgdSettings
from zeroimpl.optim.fused_adam import FusedAdam
from zeroimpl.optim.fused_optimizer import Kind


def _adagrad_settings(group: Mapping[str, Any]) -> AdagradSettings:
    return AdagradSettings(
        lr=float(group["lr"]),
        eps=float(group["eps"]),
        weight_decay=float(group["weight_decay"]),
        lr_decay=float(group["lr_decay"]),
        maximize=bool(group.get("maximize", False)),
    )


def _sgd_settings(group: Mapping[str, Any]) -> SgdSettings:
    return SgdSettings(
        lr=float(group["lr"]),
        momentum=float(group["momentum"]),
        dampening=float(group["dampening"]),
        weight_decay=float(group["weight_decay"]),
        nesterov=bool(group["nesterov"]),
        maximize=bool(group["maximize"]),
    )


ADAGRAD = Kind(_adagrad_settings, None, "sum")
SGD = Kind(_sgd_settings, "momentum_buffer", None)

TORCH_KINDS: dict[type, Kind] = {
    torch.optim.Adam: FusedAdam._kind,
    torch.optim.AdamW: FusedAdam._kind,
    torch.optim.Adagrad: ADAGRAD,
    torch.optim.SGD: SGD,
}

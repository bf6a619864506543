"""A device other than a CUDA GPU, such as Intel's XPU or Huawei's NPU."""

import logging
from functools import cache

import torch

from zeroimpl.device.cuda import Cuda

logger = logging.getLogger("zeroimpl")


class Accelerator(Cuda):
    """Its module in torch has the streams and events of `torch.cuda`, but cannot pin our pages."""

    def __init__(self, where: torch.device) -> None:
        super().__init__(where, torch.get_device_module(where))
        self.type = where.type

    def pin(self, address: int, nbytes: int) -> None:
        _warn_once(self.type)

    def unpin(self, address: int) -> None:
        pass


@cache
def _warn_once(device_type: str) -> None:
    logger.warning(
        "Host memory can be pinned only for CUDA, so copies to and from the %s are slower.",
        device_type,
    )

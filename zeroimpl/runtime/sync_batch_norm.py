"""`SyncBatchNorm` runs collectives of its own inside a pass, so it gets a fence before them."""

from typing import Any

from torch import Tensor, nn

from zeroimpl.runtime.hooks import Hook
from zeroimpl.runtime.runtime import Runtime


def fence_sync_batch_norms(model: nn.Module, runtime: Runtime) -> None:
    def fence(*_: Any) -> None:
        runtime.passes.meet("SyncBatchNorm")

    def before(module: nn.Module, args: Any) -> None:
        if module.training:
            fence()

    def after(module: nn.Module, args: Any, output: Tensor) -> None:
        if module.training and output.requires_grad:
            output.register_hook(fence)

    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            runtime.other_hooks[module, "before"] = module.register_forward_pre_hook(Hook(before))
            runtime.other_hooks[module, "after"] = module.register_forward_hook(Hook(after))

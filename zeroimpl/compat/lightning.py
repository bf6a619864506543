"""Gradient accumulation under Lightning's `Trainer`, with the result that it has without DeepSpeed.

Lightning's DeepSpeed strategy leaves accumulation to the engine, but its loop still divides the
loss by `accumulate_grad_batches`, and still clears the gradients by its own count, which restarts
in each epoch. An engine that divided and counted too would make gradients that many times too
small, and would lose micro-batches after an epoch whose length is not a multiple of that number.
So Lightning decides both, as it does under its other strategies, and the engine follows.

Fabric and manual optimization neither divide nor count, and need none of this.
"""

from typing import Any

from torch import Tensor

from zeroimpl.engine.engine import ZeroEngine


def follow_trainer(engine: ZeroEngine, config: Any) -> None:
    """Hand accumulation to the `Trainer`, if its strategy has built `engine` from `config`."""
    trainer: Any = vars(engine.module).get("_trainer")
    strategy: Any = getattr(trainer, "strategy", None)
    if config is None or getattr(strategy, "config", None) is not config:
        return
    if not engine.module.automatic_optimization:
        return
    # Lightning now calls `engine.step` only for an update, and ends each epoch with one.
    type(strategy).handles_gradient_accumulation = False
    counts_micro_batches = engine._count.managed

    def backward(loss: Tensor, retain_graph: bool | None = None) -> Tensor:
        accumulating = trainer.fit_loop._should_accumulate()
        if counts_micro_batches:
            engine.set_gradient_accumulation_boundary(not accumulating)
        loss = ZeroEngine.backward(engine, loss, retain_graph, scale_wrt_gas=False)
        if counts_micro_batches and accumulating:
            engine.step()  # ends the micro-batch, so that a checkpoint can keep its gradients
        return loss

    vars(engine)["backward"] = backward

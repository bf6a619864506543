"""The buffer pool inside an engine."""

import torch
from models import square_loss, stack
from oracle import Twins, config
from ranks import on_ranks


@on_ranks(2)
def test_a_frozen_weight_that_backward_has_read_keeps_its_block():
    """Autograd hands such a weight out as it comes from the unpack hook."""
    model = stack(6).requires_grad_(False)
    model[0].requires_grad_(True)
    expected, kept = model[5].down.weight.t().clone(), []

    def keep(module, args, output):
        output.grad_fn.register_prehook(lambda _: kept.append(output.grad_fn._saved_mat2))

    twins = Twins(model, config(3))
    model[5].down.register_forward_hook(keep)
    for step in range(3):
        twins.engine.backward(square_loss(twins.engine, twins.rank, step))
        twins.engine.step()
    assert len(kept) == 3 and all(torch.equal(weight, expected) for weight in kept)

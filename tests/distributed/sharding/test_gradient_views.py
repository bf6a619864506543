"""Whatever shares a gradient's memory has plain PyTorch's values, or its use is an error."""

import copy
import io

import pytest
import torch
from models import square_loss, stack
from oracle import close, config, sgd
from ranks import on_ranks

from zeroimpl import ZeroEngine


class Pair:
    """An engine on two ranks, and a plain model whose gradients stay in `p.grad`."""

    def __init__(self, stage):
        self.model = stack()
        self.plain = copy.deepcopy(self.model)
        self.engine = ZeroEngine(self.model, config(stage), optimizer=sgd)
        self.optimizer, self.rank = sgd(self.plain.parameters()), self.engine.global_rank

    def backward(self, batch):
        self.engine.backward(square_loss(self.engine, self.rank, batch))
        (sum(square_loss(self.plain, rank, batch) for rank in range(2)) / 2).backward()

    def weights(self, block=0):
        return self.model[block].up.weight, self.plain[block].up.weight

    def step(self):
        self.engine.step()
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.testing.assert_close(self.engine.full_state_dict(), self.plain.state_dict())


@pytest.mark.parametrize("stage", range(4))
@on_ranks(2)
def test_a_view_follows_backwards_and_assignments(stage):
    pair = Pair(stage)
    pair.backward(0)
    views = [weight.grad.data.t()[1:].unbind()[2] for weight in pair.weights()]
    pair.backward(1)
    close(*views)
    for weight, view in zip(pair.weights(1), views, strict=True):
        weight.grad = weight.grad * 0.5
        view.data.mul_(3)
    pair.backward(2)
    for view in views:
        view[0] = 1
    close(*(weight.grad.clone() for weight in pair.weights()))
    last = views[1].clone()
    pair.step()
    close(views[0], last)


@on_ranks(2)
def test_one_rank_alone_can_use_a_view_that_is_up_to_date():
    pair = Pair(3)
    pair.backward(0)
    (ours, plain), _ = ([weight.grad.cpu()[0] for weight in pair.weights(n)] for n in (0, 1))
    if pair.rank == 0:
        torch.save(ours, file := io.BytesIO())
        close(torch.load(io.BytesIO(file.getvalue())), plain)
        assert repr(ours).startswith("tensor([") and f"{ours[0]:.3f}" == f"{plain[0]:.3f}"
    pair.step()


@on_ranks(2)
def test_a_view_that_has_missed_a_backward_raises_once_the_gradient_is_gone():
    pair = Pair(2)
    pair.backward(0)
    view = pair.model[0].up.weight.grad.view(-1)
    pair.backward(1)
    pair.step()
    with pytest.raises(RuntimeError, match="has been cleared"):
        view.sum()


@pytest.mark.parametrize("alias", ["numpy", "assigned"])
@on_ranks(2)
def test_a_backward_refuses_to_leave_an_untracked_alias_behind(alias):
    pair = Pair(2)
    pair.backward(0)
    ours, _ = pair.weights()
    if alias == "numpy":
        kept = ours.grad.numpy()
    else:
        ours.grad = kept = ours.grad.clone()
    with pytest.raises(RuntimeError, match=r"shares its memory.* 0\.up\.weight"):
        pair.backward(1)
    del kept
    pair.backward(1)
    pair.step()


@on_ranks(2)
def test_an_edit_of_an_array_counts_or_raises():
    pair = Pair(2)
    pair.backward(0)
    arrays = [weight.grad.numpy() for weight in pair.weights()]
    for array, other in zip(arrays, pair.weights(1), strict=True):
        array *= 2
        other.grad = other.grad * 0.5
    arrays[0] *= 2
    with pytest.raises(RuntimeError, match="edited through a NumPy array"):
        pair.engine.step()
    pair.step()

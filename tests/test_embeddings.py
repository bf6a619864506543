"""An embedding's rows go straight to the reducer."""

import pytest
import torch
from models import LanguageModel, language_loss, tokens
from oracle import Twins, close, config
from ranks import on_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class DenseGradients(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.embedding_dense_backward.default
        return func(*args, **(kwargs or {}))


class Lookups(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embed, self.mix = nn.Embedding(37, 5, **options), nn.Linear(5, 5)

    def forward(self, text):
        first = checkpoint(self.embed, text.t().int() % 4, use_reentrant=False)
        first *= 2
        nothing = self.embed(text[:0]).sum()
        return self.mix(first).square().mean() + self.embed(text[0, 0]).sin().sum() + nothing


def lookup_loss(model, rank, step):
    return model(tokens(rank, step))


@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 2}, {"sparse": True}, {"scale_grad_by_freq": True}], ids=str
)
@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_rows_add_up_to_the_dense_gradient(stage, options):
    Twins(Lookups(**options), config(stage, gradient_accumulation_steps=2)).train(lookup_loss, 2)


@on_ranks(2)
def test_indices_may_be_overwritten_once_autograd_has_a_copy():
    def loss(model, rank, step):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            output = model(text := tokens(rank, step))
        text.zero_()
        return output.square().mean()

    Twins(nn.Embedding(37, 5), config(3)).train(loss, steps=1)


@pytest.mark.parametrize("seen_by", [None, "a hook", "autograd.grad"])
@pytest.mark.parametrize("tied", [True, False])
@on_ranks(2)
def test_a_dense_gradient_is_made_only_for_someone_who_looks(tied, seen_by):
    twins = Twins(LanguageModel(layers=1, tied=tied), config(3))
    models = twins.model, twins.plain.model
    if seen_by == "a hook":
        for model in models:
            model.embed.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    with DenseGradients() as dense:
        if seen_by == "autograd.grad":
            grads = [torch.autograd.grad(language_loss(m, 0, 0), m.embed.weight) for m in models]
            close(grads[0][0], grads[1][0])
        twins.engine.backward(language_loss(twins.engine, twins.rank, 0))
    assert dense.count == {None: 0, "a hook": 1, "autograd.grad": 2}[seen_by]
    twins.plain_backward(language_loss)
    twins.step()
    assert set(twins.engine.stats().reductions.values()) == {1}

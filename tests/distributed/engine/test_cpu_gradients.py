"""The gradients of embeddings and of large linear layers go straight to the reducer."""

import io
import warnings
from contextlib import ExitStack
from functools import partial, wraps
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from awkward import CASES
from models import LanguageModel, language_loss, square_loss, stack, tokens
from oracle import Twins, close, config
from ranks import on_ranks
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from zeroimpl.engine import cpu_gradients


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


def every_linear_is_large():
    return mock.patch.object(cpu_gradients, "LARGE_LINEAR", 0)


@pytest.mark.parametrize("seen_by", [None, "a hook", "autograd.grad", "create_graph"])
@pytest.mark.parametrize(("stage", "tied"), [(1, False), (3, True)])
@on_ranks(3)
def test_a_large_linear_layers_gradient_is_made_in_place(stage, tied, seen_by):
    settings = config(stage, gradient_accumulation_steps=2)
    with every_linear_is_large():
        twins = Twins(LanguageModel(layers=1, tied=tied), settings)

    def loss(model, rank, step):
        loss, weight = language_loss(model, rank, step), model.head.weight
        if seen_by in ("autograd.grad", "create_graph"):
            graph = seen_by == "create_graph"
            (grad,) = torch.autograd.grad(loss, weight, retain_graph=True, create_graph=graph)
            loss = loss + (grad * weight).sum()
        return loss

    for model in (twins.model, twins.plain.model) if seen_by == "a hook" else ():
        model.head.weight.register_hook(lambda grad: grad.roll(1, 0))
    put = cpu_gradients.Product.put
    with mock.patch.object(cpu_gradients.Product, "put", autospec=True, side_effect=put) as spy:
        twins.train(loss, steps=2)
    assert spy.call_count >= 4 * (2 if seen_by == "a hook" else 3)
    assert seen_by == "create_graph" or spy.call_count <= 4 * (2 if seen_by == "a hook" else 3)


@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_awkward_models_with_all_gradients_in_place(name):
    """That is, with every slice read from the peer's memory too."""
    with (
        every_linear_is_large(),
        mock.patch("zeroimpl.distributed.cpu.peer_memory.MIN_SLICE_BYTES", 0),
    ):
        twins = Twins(CASES[name](), config(3), tolerance=2e-3 if name == "Lora" else None)
        twins.train(CASES[name].loss, steps=2, check_weights=False).check_weights()


class Tripling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (
            func(*args, **(kwargs or {})) * 3 if func is F.linear else func(*args, **(kwargs or {}))
        )


def tripled(function):
    return wraps(function)(lambda *args: function(*args) * 3)


@pytest.mark.parametrize(
    "how", ["hook", "global hook", "forward", "class", "function", "mode", "bias"]
)
@on_ranks(1)
def test_an_output_that_something_has_changed_keeps_its_history(how):
    def triple(module, args, output):
        return output * 3 if isinstance(module, nn.Linear) else None

    model = stack(2)
    if how == "bias":
        parametrize.register_parametrization(model[0].up, "bias", nn.Dropout())
    with every_linear_is_large(), ExitStack() as changes:
        twins = Twins(model, config(1))
        for layer in (twins.model[0].up, twins.plain.model[0].up):
            if how == "hook":
                layer.register_forward_hook(triple, prepend=True)
            if how == "forward":
                layer.forward = tripled(layer.forward)
        everywhere = {
            "global hook": lambda: nn.modules.module.register_module_forward_hook(triple),
            "class": lambda: mock.patch.object(nn.Linear, "forward", tripled(nn.Linear.forward)),
            "function": lambda: mock.patch.object(F, "linear", tripled(F.linear)),
            "mode": Tripling,
        }
        changes.enter_context(everywhere.get(how, ExitStack)())
        twins.train(lambda *args: torch.manual_seed(0) and square_loss(*args), steps=1)


@on_ranks(1)
def test_a_trace_of_the_model_can_be_saved():
    model, x = nn.Sequential(nn.Linear(3, 2)), torch.ones(1, 3)
    with every_linear_is_large(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        engine = Twins(model, config(1)).engine
        torch.jit.save(torch.jit.trace(engine.module, x), file := io.BytesIO())
        assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(x), engine(x))


class Selective(nn.Sequential):
    def forward(self, x):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        for block in self:
            x = checkpoint(self._with_a_touch, block, x, use_reentrant=False, context_fn=contexts)
        return x

    def _with_a_touch(self, block, x):
        return block(x) * self[0].norm.weight


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_selective_checkpointing_sees_neither_gathers_nor_gradients_in_place(stage):
    with every_linear_is_large():
        Twins(Selective(*stack()), config(stage)).train(
            square_loss, check_weights=False
        ).check_weights()

"""zero.Init, offload_states, activations on the host and torch.compile, on the card."""

import copy
import gc

import pytest
import torch
from layouts import ON_A_CARD, config, needs_a_card, on_gpus, train
from models import Checkpointed, LanguageModel, language_loss, size, square_loss, stack
from oracle import DEVICE, Twins, adamw, batch, close, sgd
from torch import nn

from zeroimpl import ZeroEngine, zero


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("store", ["device", "nvme", "host"])
@on_gpus()
def test_a_model_built_under_init(store):
    settings = config(3, store=store)
    with DEVICE:
        torch.manual_seed(1)
        plain = LanguageModel()
        torch.manual_seed(1)
        with zero.Init(config=settings):
            model = LanguageModel()
    twins = Twins(copy.deepcopy(plain), settings)
    twins.model, twins.engine = model, ZeroEngine(model, settings, optimizer=sgd)
    state = twins.engine.full_state_dict()
    torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0, check_device=False)
    train(twins, language_loss)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("non_blocking", [False, True])
@on_gpus()
def test_offload_states_frees_the_memory_and_loses_nothing(non_blocking, stage):
    twins = Twins(LanguageModel(), config(stage, "bf16"), adamw).train(language_loss, steps=1)
    engine, before = twins.engine, allocated()
    engine.offload_states(non_blocking=non_blocking)
    memory = engine.memory()
    assert memory.on_host == memory.model_state > 0
    if ON_A_CARD and not non_blocking:
        assert before - allocated() >= 0.9 * memory.model_state
    engine.reload_states(non_blocking=non_blocking)
    train(twins, language_loss)
    assert engine.memory().on_host == 0


@pytest.mark.parametrize("contiguous", [False, True])
@on_gpus()
def test_activations_on_the_host(contiguous):
    block = {"cpu_checkpointing": True, "contiguous_memory_optimization": contiguous}
    twins = Twins(Checkpointed(*stack(8)), config(3, activation_checkpointing=block))
    train(twins, square_loss)
    if ON_A_CARD:
        x, before = batch(0, 0, 2**14, 13), allocated()
        output = twins.engine(x)
        assert allocated() - before < 5 * output.nbytes  # on the card, 8 would be kept


@pytest.mark.takes_long
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("what", ["model", "blocks"])
@on_gpus(simulate=False)  # dynamo compiles nothing under a dispatch mode
def test_torch_compile(what, stage):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if ON_A_CARD else "aot_eager")(graph, inputs)

    torch.compiler.reset()
    twins = Twins(stack(3), config(stage), adamw, tolerance=1e-3)
    for module in [twins.model] if what == "model" else twins.model:
        module.compile(backend=backend)
    train(twins, square_loss)
    assert graphs


@needs_a_card
@on_gpus()
def test_stage_3_holds_a_fraction_of_the_model_under_offload():
    Twins(stack(1), config(0)).train(square_loss, steps=1)  # cuBLAS takes its workspaces
    before = allocated()
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(48)))
    engine = ZeroEngine(model, config(3, store="host"), optimizer=adamw)
    x = batch(engine.global_rank, 0, 4, 256)
    for _ in range(2):
        engine.backward(engine(x).square().mean())
        engine.step()
    assert engine.memory().peak_buffers < 4 * size(model) / 2
    assert allocated() - before < 4 * size(model) / 2


@pytest.mark.parametrize("stage", [2, 3])
@on_gpus()
def test_calls_below_python_and_aliases(stage):
    twins = Twins(stack(), config(stage))
    weight, plain = twins.model[1].up.weight, twins.plain.model[1].up.weight
    lazy = weight.detach() if stage == 3 else weight
    for read in (torch.Tensor.clone, torch.vmap(torch.sin), lambda x: x.new_empty(0).set_(x.data)):
        twins.train(square_loss, steps=1, check_weights=False)
        close(read(weight).clone(), read(plain))
        close(read(lazy).clone(), read(plain))
    view, other = weight.data, torch.zeros_like(weight)
    twins.model[2].up.weight.data = other
    twins.engine.backward(square_loss(twins.engine, twins.rank, 0))
    twins.engine.step()
    assert torch.equal(view, weight) and not torch.equal(view, plain)
    assert torch.equal(other, twins.model[2].up.weight) and other.any()

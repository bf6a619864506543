"""Compiled blocks train to plain PyTorch's gradients and weights, as one shared graph."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, build
from models import WIDTH, Block, LanguageModel, language_loss, size, square_loss, stack, tokens
from oracle import Twins, assert_released, batch, close, config, seeded
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from zeroimpl import ZeroEngine
from zeroimpl.zero import GatheredParameters


class Counting:
    """A backend that counts the graphs that it is given, and their runs."""

    def __init__(self, backend="aot_eager"):
        torch.compiler.reset()
        self.backend, self.graphs, self.runs = torch._dynamo.lookup_backend(backend), 0, 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = self.backend(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def in_place(blocks, index, **options):
    blocks[index].compile(**options)


def wrapped(blocks, index, **options):
    blocks[index] = torch.compile(blocks[index], **options)


def forward_only(blocks, index, **options):
    blocks[index].forward = torch.compile(blocks[index].forward, **options)


def compile_each(blocks, how=in_place, fullgraph=True, backend="aot_eager"):
    counting = Counting(backend)
    for index in range(len(blocks)):
        how(blocks, index, backend=counting, fullgraph=fullgraph)
    return counting


def with_eager_oracle(twins):
    """Undo what the oracle has copied of `torch.compile`, and give it the model's names."""
    plain = twins.plain
    for module in list(plain.model.modules()):
        vars(module).pop("forward", None)
        for name, child in module.named_children():
            setattr(module, name, getattr(child, "_orig_mod", child))
    names = [name for name, _ in twins.model.named_parameters()]
    plain.params, plain.masters, twins.start = (
        dict(zip(names, table.values(), strict=True))
        for table in (plain.params, plain.masters, twins.start)
    )
    return twins


def under_autocast(loss):
    def cast(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(*arguments)

    return cast


@pytest.mark.parametrize(
    ("stage", "how", "before"),
    [(3, how, before) for how in (in_place, wrapped, forward_only) for before in (True, False)]
    + [(0, forward_only, True), (1, wrapped, False), (2, in_place, False)],
)
@on_ranks(2)
def test_blocks_share_one_graph(stage, how, before):
    model = LanguageModel(layers=10)  # more than dynamo's limit of recompiles
    counting = compile_each(model.blocks, how) if before else None
    twins = Twins(model, config(stage))
    counting = counting or compile_each(model.blocks, how)
    with_eager_oracle(twins).train(language_loss, steps=2)
    assert (counting.graphs, counting.runs) == (1, 2 * 10)


@on_ranks(2)
def test_wrapping_first_leaves_the_plan_as_it_is():
    eager, compiled = LanguageModel(), LanguageModel()
    compile_each(compiled.blocks, wrapped)
    assert str(ZeroEngine(compiled, config(3)).plan) == str(ZeroEngine(eager, config(3)).plan)


@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(2)
def test_stage_3_holds_and_sends_no_more_than_without_compile(autocast):
    def measure(compiled):
        engine = ZeroEngine(model := stack(8, 64), config(3), model_parameters=model.parameters())
        if compiled:
            compile_each(model)
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = engine(batch(0, 0, 1, 64).requires_grad_()).sum()
            assert_released(engine, but=size(model[0]))
            saved = saved_bytes(loss) if compiled else 0
            engine.backward(loss)
            engine.step()
        return engine.stats(), engine.memory(), saved

    (eager, eager_memory, _), (stats, memory, saved) = measure(False), measure(True)
    assert stats.gathers == eager.gathers
    assert stats.peak_live_parameters == eager.peak_live_parameters <= 2 * size(Block(64))
    assert memory.peak_buffers <= eager_memory.peak_buffers
    assert 0 < saved < 2 * size(Block(64)), "eight blocks' activations are less than one's weights"


def saved_bytes(loss):
    """Add up the tensors that compiled graphs have saved as they are, and not as references."""
    total, nodes = 0, [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        nodes.extend(following for following, _ in node.next_functions if following)
        for saved in getattr(node, "_raw_saved_tensors", ()):
            total += sum(item.nbytes for item in saved.data if isinstance(item, torch.Tensor))
    return total


@on_ranks(2, timeout=600)  # With an empty cache, each rank compiles C++ for minutes.
def test_inductor():
    twins = Twins(stack(3), config(3))
    counting = compile_each(twins.model, backend="inductor")
    twins.train(lambda model, *at: model(batch(*at, 5, WIDTH).requires_grad_()).square().mean())
    assert (counting.graphs, counting.runs) == (1, 3 * 3)


@pytest.mark.parametrize("precision", ["bf16", "autocast"])
@on_ranks(2)
def test_precision_with_frozen_weights(precision):
    model = LanguageModel()
    for block in model.blocks:
        block.up.requires_grad_(False)
    twins = Twins(model, config(3, precision), tolerance=6e-2)
    counting = compile_each(model.blocks)
    twins.train(under_autocast(language_loss) if precision == "autocast" else language_loss, 2)
    assert (counting.graphs, counting.runs) == (1, 2 * 4)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_evaluation_between_micro_batches_compiles_once_and_reads_no_gradient(stage):
    twins = Twins(LanguageModel(), config(stage, "bf16"))
    counting = compile_each(twins.model.blocks)
    for step in range(3):
        twins.engine.backward(language_loss(twins.engine, twins.rank, step))
        twins.plain_backward(language_loss)
        if stage == 3 or twins.rank == 0:
            with torch.no_grad():
                text = tokens(twins.rank, 9)
                close(twins.engine(text), twins.plain.model(text), 6e-2)
        twins.step()
    assert counting.graphs == 1 + (stage == 3 or twins.rank == 0)


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("where", ["around", "around, reentrant", "inside"])
@on_ranks(2)
def test_activation_checkpointing(where):
    def loss(model, rank, step):
        x = batch(rank, step, 5, WIDTH).requires_grad_()
        for block in getattr(model, "module", model):
            x = block(x) if inside else checkpoint(block, x, use_reentrant="reentrant" in where)
        return x.square().mean()

    inside = where == "inside"
    model = nn.Sequential(*((Checkpointed if inside else Block)() for _ in range(6)))
    twins, counting = Twins(model, config(3)), compile_each(model)
    twins.train(loss, steps=2, check_gradients=False, check_weights=False)
    assert twins.engine.stats().peak_live_parameters <= size(model) / 2
    twins.train(loss, steps=1)
    assert counting.graphs == 1 + ("reentrant" in where)  # whose forward is without gradients
    assert counting.runs == 3 * 6 * (1 if inside else 2)


class Skipping(LanguageModel):
    def forward(self, tokens, skipped):
        x = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            x = x if index in skipped else block(x)
        return self.head(x)


@on_ranks(2)
def test_ranks_that_skip_blocks_and_compile_at_different_times():
    def loss(model, rank, step):
        skipped = range(4) if (rank, step) == (1, 0) else [(rank + step) % 4]
        return model(tokens(rank, step), skipped).square().mean()

    twins = Twins(Skipping(), config(3))
    counting = compile_each(twins.model.blocks, wrapped)
    with_eager_oracle(twins).train(loss)
    assert (counting.graphs, counting.runs) == (1, 9 - 3 * twins.rank)


@pytest.mark.parametrize("how", [in_place, forward_only])
@on_ranks(2)
def test_block_that_the_plan_splits_is_still_one_graph(how):
    settings = config(3, own={"max_unit_size": 500}, activation_checkpointing={"profile": True})
    twins = Twins(LanguageModel(), settings)
    assert "blocks.0.up" in [unit.name for unit in twins.engine.plan.units]
    counting = compile_each(twins.model.blocks, how)
    twins.train(language_loss, steps=2)
    assert (counting.graphs, counting.runs) == (1, 2 * 4)


@on_ranks(2)
def test_units_that_the_user_chose_stay_apart():
    twins = Twins(LanguageModel(), config(3, own={"units": ["*.up"]}))
    compile_each(twins.model.blocks)
    with pytest.raises(Exception, match="leave out fullgraph=True"):
        language_loss(twins.engine, twins.rank, 0)
    compile_each(twins.model.blocks, fullgraph=False)
    twins.train(language_loss, steps=2)


@on_ranks(2)
def test_torchs_own_layer_wrapped_after_the_engine():
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4))
    twins = Twins(nn.Sequential(*layers), config(3))
    counting = compile_each(twins.model, wrapped)
    with_eager_oracle(twins).train(square_loss, steps=2)
    assert (counting.graphs, counting.runs) == (2, 2 * 4)  # the first input needs no gradient


@on_ranks(2)
def test_compiled_part_of_a_block_under_autocast():
    twins, counting = Twins(LanguageModel(), config(3), tolerance=6e-2), Counting()
    for block in twins.model.blocks:
        block.up = torch.compile(block.up, backend=counting, fullgraph=True)
    with_eager_oracle(twins).train(under_autocast(language_loss), steps=2)
    assert (counting.graphs, counting.runs) == (1, 2 * 4)


@pytest.mark.parametrize(("stage", "what"), [(2, "model"), (3, "model"), (3, "engine")])
@on_ranks(2)
def test_whole_model(stage, what):
    twins, counting = Twins(LanguageModel(layers=6), config(stage)), Counting()
    compiled = torch.compile(getattr(twins, what), backend=counting)

    def loss(model, *at):
        return language_loss(compiled if model is twins.engine else model, *at)

    twins.train(loss, steps=2, check_gradients=False, check_weights=False)
    assert twins.engine.stats().peak_live_parameters <= size(twins.model) / 2
    graphs, runs = counting.graphs, counting.runs
    twins.train(loss, steps=1)
    assert counting.graphs == graphs
    assert counting.runs == runs + 1 if stage == 2 else counting.runs >= runs + 6


@on_ranks(2)
def test_backward_and_step_inside_compiled_functions():
    twins, counting = Twins(stack(3), config(3)), Counting()

    @torch.compile(backend=counting)
    def backward(x):
        twins.engine(x).square().mean().backward()

    step = torch.compile(lambda: twins.engine.step(), backend=counting)
    for number in range(2):
        backward(batch(twins.rank, number, 5, WIDTH))
        twins.plain_backward(square_loss)
        twins.check_gradients()
        step()
        twins.plain.step()
        twins.check_weights()
    assert counting.graphs == 3  # the first block, the others, and the loss


@on_ranks(2)
def test_released_weight_in_a_compiled_function_is_gathered_on_demand():
    def head(x, weight):
        return F.linear(x.tanh(), weight).square().mean()

    def loss(model, rank, step):
        function = compiled if model is twins.engine else head
        x = model(batch(rank, step, 5, WIDTH))
        return function(x, getattr(model, "module", model)[0].up.weight)

    twins = Twins(stack(), config(3))
    compiled = torch.compile(head, backend=Counting(), fullgraph=True)
    with pytest.raises(Exception, match=r"0\.up\.weight is used outside(.|\n)*zeroimpl.unsharded"):
        loss(twins.engine, twins.rank, 0)
    compiled = torch.compile(head, backend=Counting())
    twins.train(loss)


@on_ranks(2)
def test_graph_from_when_the_weights_were_whole_does_not_run_on_released_ones():
    model, x, counting = stack(), batch(0, 0, 5, WIDTH), Counting()
    layers = [model[0].up, model[1].up]
    expected = [layer(x) for layer in layers]
    first = torch.compile(lambda: F.linear(x, layers[0].weight, layers[0].bias), backend=counting)
    second = torch.compile(lambda: F.linear(x, layers[1].weight, layers[1].bias), backend=counting)
    first(), first()
    ZeroEngine(model, config(3))
    with GatheredParameters(model.parameters()):
        second(), second()
    assert counting.runs == 4
    close(first(), expected[0])
    close(second(), expected[1])
    assert counting.runs == 4


class KeepsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.weight, (grad * ctx.saved_tensors[0]).sum(0)


class Unusual(Block):
    def forward(self, x):
        self.down.weight.data.clamp_(-0.1, 0.1)
        return super().forward(KeepsWeight.apply(x, self.norm.weight))


@on_ranks(2)
def test_block_that_edits_a_weight_and_keeps_another_on_a_context():
    twins = Twins(nn.Sequential(*(Unusual() for _ in range(4))), config(3))
    counting = compile_each(twins.model, fullgraph=False)
    twins.train(square_loss, steps=2)
    assert counting.runs >= 2 * 4


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}])
@on_ranks(2)
def test_cuda_graphs_are_refused_for_weights_that_move(options):
    torch.compiler.reset()
    twins = Twins(stack(), config(3))
    twins.model[1].compile(**options)
    with pytest.raises(Exception, match=r"CUDA graphs.*1\.norm\.weight"):
        square_loss(twins.engine, twins.rank, 0)
    assert_released(twins.engine, but=size(twins.model[0]))


@pytest.mark.parametrize(
    ("name", "path"), [("LlamaForCausalLM", "model.layers"), ("GPT2LMHeadModel", "transformer.h")]
)
@on_ranks(2)
def test_transformers(name, path):
    def loss(model, rank, step):
        return model(**ARCHITECTURES[name][1](seeded(rank, step)), use_cache=False).loss

    twins = Twins(build(name), config(3), tolerance=1e-3)
    counting = compile_each(twins.model.get_submodule(path))
    twins.train(loss, steps=2)
    assert (counting.graphs, counting.runs) == (1, 2 * 2)


def test_importing_zeroimpl_does_not_import_dynamo():
    code = "import sys, zeroimpl; sys.exit('torch._dynamo' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

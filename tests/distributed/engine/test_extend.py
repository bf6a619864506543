"""The extension points, and the examples that use them."""

import ast
import copy
import gc
import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import clusters
import pytest
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss, square_loss, stack
from oracle import Twins, adamw, close, config, sgd
from paths import ROOT
from ranks import on_ranks, run
from stores import device_for, offloaded
from tiers import slow

from zeroimpl import ConfigError, OffloadError, OutOfStepError, ZeroEngine, forecast
from zeroimpl.extend import Codec, Extensions, PieceOptimizer, Store
from zeroimpl.sharding.extensions import codecs_of
from zeroimpl.utils import safe_get_full_grad

EXAMPLES = ROOT / "examples"


def step(engine, number=0):
    engine.backward(language_loss(engine, dist.get_rank(), number))
    engine.step()


# Plan


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(3)
def test_groups_become_units(stage):
    model = LanguageModel()
    model.blocks[1].up.requires_grad_(False)
    groups = [["blocks.0", "blocks.1"], ("blocks.2.up", "blocks.3.down", "head")]
    twins = Twins(model, config(stage), extensions=Extensions(plan=lambda _: iter(groups)))
    units = {u.modules: [p.name for p in u.parameters] for u in twins.engine.plan.units}
    assert len(units["blocks.0", "blocks.1"]) == 10
    assert units["blocks.1",] == ["blocks.1.up.weight", "blocks.1.up.bias"]
    assert len(units["blocks.2.up", "blocks.3.down"]) == 4
    assert units["embed", "head"] == ["embed.weight"]
    twins.train(language_loss)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["blocks.0"], "groups of names"),
        ([[0]], "groups of names"),
        ([["blocks.9"]], "'blocks.9' is no module"),
        ([["blocks"]], "has no forward"),
        ([["norm"], ["norm"]], "comes twice"),
        ([["blocks.0"], ["blocks.0.up"]], "lies within 'blocks.0'"),
    ],
)
@on_ranks(2)
def test_bad_groups(groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ZeroEngine(LanguageModel(), config(3), extensions=Extensions(plan=lambda _: groups))


# Prefetch


@pytest.mark.parametrize(("limit", "most_units"), [(None, 4), (2, 2)])
@on_ranks(2)
def test_a_policy_decides_within_the_limit(limit, most_units):
    asked, size = [], sum(p.numel() for p in stack(1).parameters())

    def policy(current, ahead):
        asked.append((current.name, *(unit.name for unit in ahead)))
        return len(ahead) <= 3

    settings = config(3, zero={"max_live_parameters": limit and limit * size})
    twins = Twins(stack(8), settings, extensions=Extensions(prefetch=policy)).train(square_loss)
    assert twins.engine.stats().peak_live_parameters == most_units * size
    assert {("0", "1"), ("7", "6")} <= set(asked) and max(map(len, asked)) == 5 - 3 * bool(limit)


@pytest.mark.usefixtures("fresh_ranks")  # they end up out of step for good
@on_ranks(2)
def test_policies_that_differ_raise_before_they_take_effect():
    policy = Extensions(prefetch=lambda current, ahead: len(ahead) <= dist.get_rank())
    engine = ZeroEngine(LanguageModel(), config(3), optimizer=sgd, extensions=policy)
    with pytest.raises(OutOfStepError, match="prefetch policy"):
        step(engine)


# Codecs


class Exact(Codec):
    block = 128

    def encode(self, blocks):
        return blocks.double()

    def decode(self, rows):
        return rows


class Signs(Codec):
    """It makes garbage of padding."""

    block = 8

    def encode(self, blocks):
        return torch.where(blocks < 0, -1, 1) * blocks.abs().mean(1, keepdim=True).half()

    def decode(self, rows):
        return rows


@pytest.mark.parametrize(
    ("ranks", "stage", "zero", "store"),
    [
        (3, 3, clusters.WEIGHTS | clusters.GRADIENTS, "device"),
        (3, 1, clusters.FEEDBACK, "device"),
        (4, 3, clusters.ZEROPP, "device"),
        (2, 3, clusters.WEIGHTS | clusters.GRADIENTS, "host, simulated"),
    ],
)
@on_ranks()
def test_an_exact_codec_gives_the_plain_result_and_is_priced(ranks, stage, zero, store):
    settings = offloaded(clusters.config(stage, zero, per_node=2 if ranks == 4 else 1), store)
    codecs = Extensions(gradient_codec=Exact(), weight_codec=Exact() if stage == 3 else None)
    with device_for(store):
        expected = forecast(LanguageModel(), settings, extensions=codecs)
        engine = Twins(LanguageModel(), settings, extensions=codecs).train(language_loss).engine
        sent = clusters.traffic(engine, lambda: step(engine))
    assert (sent["gather_bytes"], sent["reduce_bytes"]) == (
        expected.gather_bytes,
        expected.reduce_bytes,
    )
    if ranks == 3:
        assert sent["reduce_bytes"] == 8 * (ranks - 1) * sum(expected.shards.values())


class Fragile(Exact):
    broken = None

    def encode(self, blocks):
        if self.broken == "encode":
            raise KeyError("no table")
        return super().encode(blocks)

    def decode(self, rows):
        if self.broken == "decode":
            raise KeyError("no table")
        return rows


@pytest.mark.parametrize(
    ("which", "method", "zero", "store"),
    [
        ("gradient_codec", "encode", clusters.FEEDBACK, "device"),
        slow("gradient_codec", "decode", clusters.GRADIENTS, "device, simulated"),
        slow("weight_codec", "encode", clusters.WEIGHTS, "device, simulated"),
        ("weight_codec", "decode", clusters.WEIGHTS | clusters.SECONDARY, "device"),
    ],
)
@on_ranks(4)
def test_a_codec_that_raises_on_one_rank_ends_the_step_on_all(which, method, zero, store):
    codec, settings = Fragile(), clusters.config(3, zero, gradient_accumulation_steps=2)
    with device_for(store):
        twins = Twins(LanguageModel(), settings, extensions=Extensions(**{which: codec}))
        engine = twins.train(language_loss, steps=1).engine
        if "zero_hpz_partition_size" not in zero:  # which would spare the second its codec
            step(engine, 6)  # the first of two micro-batches
        codec.broken = method if dist.get_rank() == 1 else None
        with pytest.raises(
            RuntimeError, match=r"codec has raised KeyError\('no table'\) on rank 1"
        ):
            loss = language_loss(engine, dist.get_rank(), 7)
            assert which == "gradient_codec", "a loss has come from corrupted weights"
            engine.backward(loss)
        codec.broken = None
        gc.collect()  # the traceback has views of a unit, which keep it gathered
        twins.train(language_loss, steps=2)


@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (1, {}), (3, {}), (2, clusters.HYBRID)])
@on_ranks(4)
def test_a_codecs_garbage_in_the_padding_stays_out_of_the_norm(stage, zero):
    settings, model = clusters.config(stage, zero | clusters.GRADIENTS), LanguageModel()
    engine = ZeroEngine(
        model, settings, optimizer=sgd, extensions=Extensions(gradient_codec=Signs())
    )
    engine.backward(language_loss(engine, dist.get_rank(), 0))
    norm = torch.cat([safe_get_full_grad(p).flatten() for p in model.parameters()]).norm()
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"block": 48}, "power of two"),
        ({"encode": lambda _, blocks: blocks.flatten()}, "one row for each block"),
        ({"encode": lambda _, blocks: blocks.mul_(2)}, "changes its argument"),
        ({"decode": lambda _, rows: rows[:, 1:]}, "128 elements for each row"),
        ({"decode": lambda _, rows: rows + 1}, "zeros as zeros"),
        ({"encode": lambda _, blocks: blocks.sign()}, "hide an overflow"),
    ],
)
def test_bad_codecs(members, message):
    with pytest.raises(ValueError, match=message):
        codecs_of(Extensions(gradient_codec=type("Bad", (Exact,), members)()), torch.device("cpu"))


# Stores


class Pages(Store):
    def __init__(self, path):
        self.path, self.pages, self.closed, self.broken = path, {}, False, False

    def write(self, offset, data):
        if self.broken:
            raise KeyError("no room")
        for at in range(0, len(data), 4096):
            self.pages[offset + at] = bytes(data[at : at + 4096])

    def read(self, offset, into):
        for at in range(0, len(into), 4096):
            if offset + at in self.pages:
                into[at : at + 4096] = self.pages[offset + at]

    def close(self):
        self.closed = True


def with_pages(settings):
    stores = []

    def open_store(path):
        stores.append(Pages(path))
        return stores[-1]

    return Twins(LanguageModel(), settings, adamw, extensions=Extensions(store=open_store)), stores


@pytest.mark.parametrize(("stage", "precision"), [(1, "fp32"), (3, "fp32"), (3, "bf16")])
@on_ranks(2)
def test_a_store_holds_the_shards(stage, precision, tmp_path):
    settings = config(stage, precision, gradient_accumulation_steps=2)
    twins, stores = with_pages(offloaded(settings, "nvme", tmp_path / "unused"))
    engine, (store,) = twins.train(language_loss).engine, stores
    assert 4096 * len(store.pages) >= engine.memory().on_disk > 0
    engine.save_checkpoint(tmp_path)
    step(engine)
    engine.load_checkpoint(tmp_path)
    twins.train(language_loss, steps=1)
    engine.destroy()
    assert store.closed and store.path.endswith("unused") and not Path(store.path).exists()


@on_ranks(2)
def test_a_store_that_fails_on_one_rank_raises_on_all():
    twins, stores = with_pages(offloaded(config(2), "nvme"))
    stores[0].broken = dist.get_rank() == 1
    with pytest.raises(OffloadError, match=r"rank 1.*Pages has raised KeyError\('no room'\)"):
        step(twins.engine)


# Optimizers


class Normalized(PieceOptimizer):
    """It uses all that a piece has, and edits the state while it measures."""

    state_names = ("mean",)

    def __init__(self, params):
        params = list(params)
        super().__init__(
            [{"params": params[::2], "lr": 0.1}, {"params": params[1::2]}], {"lr": 0.3}
        )

    def measure(self, piece):
        return piece.state["mean"].lerp_(
            piece.grad, 1 / piece.step
        ).square().sum(), piece.grad.sum()

    def update(self, piece, totals):
        centered = piece.grad.sub_(totals[1] / piece.shape.numel())
        direction = piece.state["mean"] / (totals[0] ** 0.5 + 0.1) + centered
        piece.weights.sub_(direction, alpha=piece.group["lr"])


@pytest.mark.parametrize(
    ("ranks", "stage", "precision", "store", "zero"),
    [
        (3, 0, "fp32", "device", {}),
        (3, 1, "fp16", "device", {}),
        (3, 3, "fp32", "nvme", {"sub_group_size": 4096}),
        (4, 2, "fp32", "device", clusters.HYBRID),
        (2, 3, "bf16", "host, simulated", {}),
    ],
)
@on_ranks()
def test_pieces_give_the_result_of_whole_tensors(ranks, stage, precision, store, zero, tmp_path):
    settings = config(stage, precision, zero=zero, gradient_clipping=0.3)
    model = LanguageModel(layers=2, hidden=1201 if store == "nvme" else 29)
    model.unused = torch.nn.Linear(3, 5)
    with device_for(store):
        twins = Twins(model, offloaded(settings, store), Normalized).train(language_loss)
        twins.engine.save_checkpoint(tmp_path)
        step(twins.engine)
        twins.engine.load_checkpoint(tmp_path)
        twins.train(language_loss, steps=1)


def test_a_piece_optimizer_alone_follows_its_formula():
    weights = [torch.nn.Parameter(torch.randn(3, 2).t()) for _ in range(2)]
    start, grad = copy.deepcopy(weights), torch.randn(2, 3)
    weights[0].grad = grad.clone()
    Normalized(weights).step()
    close(weights[0], start[0] - 0.1 * (grad / (grad.norm() + 0.1) + grad - grad.mean()), 1e-6)
    assert torch.equal(weights[0].grad, grad) and torch.equal(weights[1], start[1])


@on_ranks(2)
def test_an_optimizer_whose_measures_do_not_add_up_is_refused():
    class Norms(Normalized):
        def measure(self, piece):
            return piece.grad.norm(), piece.grad.mean()

    with pytest.raises(ValueError, match="Norms gives another result on pieces"):
        ZeroEngine(stack(), config(3), optimizer=Norms)

    class Biases(Normalized):
        def measure(self, piece):
            return (Normalized if len(piece.shape) > 1 else Norms).measure(self, piece)

    with pytest.raises(ValueError, match="Biases gives another result on pieces"):
        ZeroEngine(stack(), config(3), optimizer=Biases)


# All of them


@pytest.mark.parametrize(
    ("name", "stage", "zero", "key"),
    [
        ("prefetch", 2, {}, "stage"),
        ("prefetch", 3, {"overlap_comm": False}, "overlap_comm"),
        ("prefetch", 3, {"prefetch_bucket_size": 5}, "prefetch_bucket_size"),
        ("weight_codec", 3, {}, "zero_quantized_weights"),
        ("gradient_codec", 3, {}, "zero_quantized_gradients"),
        ("store", 3, {"offload_optimizer": {"device": "cpu"}}, "offload_optimizer.device"),
        ("store", 3, {"offload_param": {"device": "nvme", "nvme_path": "."}}, "max_in_cpu"),
    ],
)
@on_ranks(2)
def test_an_extension_that_would_be_unused_is_refused(name, stage, zero, key):
    extensions = Extensions(**{name: Exact() if "codec" in name else Pages})
    with pytest.raises(ConfigError, match=f"{key}: rules out the {name} extension"):
        ZeroEngine(stack(), config(stage, zero=zero), optimizer=sgd, extensions=extensions)


@on_ranks(2)
def test_ranks_with_different_extensions_all_raise():
    extensions = Extensions(gradient_codec=Exact() if dist.get_rank() else Signs())
    with pytest.raises(ValueError, match="the codecs is"):
        ZeroEngine(stack(), config(2, zero=clusters.GRADIENTS), extensions=extensions)
    with pytest.raises(TypeError, match="instance of a Codec subclass"):
        Extensions(gradient_codec=Exact)
    with pytest.raises(TypeError, match=r"must be a zeroimpl\.extend\.Extensions"):
        ZeroEngine(stack(), extensions={"store": Pages})


def compare_in(example):
    with mock.patch.object(sys, "path", [*sys.path, str(EXAMPLES)]):
        return importlib.import_module(example).compare()


def measured(example, capsys):
    """Run it as a script, on this suite's ranks."""
    source = (EXAMPLES / f"{example}.py").read_text()
    imported = {n.module for n in ast.walk(ast.parse(source)) if isinstance(n, ast.ImportFrom)}
    assert {m for m in imported if "zeroimpl." in m} == {"zeroimpl.extend", "zeroimpl.testing"}
    assert len(source.splitlines()) < 60 and "._" not in source.replace(".__init__", "")
    results = run(2, compare_in, example=example)
    with mock.patch("zeroimpl.testing.run", return_value=results):
        runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(results[0])
    return results[0]


@pytest.mark.slow
def test_the_example_of_a_prefetch_policy(capsys):
    counts, hits, live, _ = zip(*measured("prefetch_policy", capsys), strict=True)
    assert hits[0] == 0 < hits[1]
    assert list(live) == [(1 + count) * 383 * 384 for count in counts]


def test_the_example_of_a_codec(capsys):
    results = measured("gradient_codec", capsys)
    (exact_bytes, exact_loss), (nbytes, loss) = results["exact"], results["top-k"]
    assert nbytes < exact_bytes / 10 and exact_loss != loss < 1.5 * exact_loss


@pytest.mark.slow
def test_the_example_of_an_optimizer(capsys):
    rows = {(name, lr): rest for name, lr, *rest in measured("lars_optimizer", capsys)}
    assert rows["LARS", 0.03][0] > rows["SGD", 0.03][0] == 0
    assert rows["LARS", 0.03][1] < rows["SGD", 0.03][1] / 2

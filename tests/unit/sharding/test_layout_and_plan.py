"""Layouts and plans. Both are pure, so no rank is needed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Block, LanguageModel, size
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, MixtralConfig

from zeroimpl.config import load_config
from zeroimpl.sharding.layout import ALIGNMENT, Layout
from zeroimpl.sharding.model_plan import _policy
from zeroimpl.sharding.plan import ParameterPlan, make_plan


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(1, 70))
def test_pieces_and_padding_tile_the_buffer(numels, ranks):
    layout = Layout(numels, ranks)
    owner = dict.fromkeys([*layout.padding(), *range(layout.end, layout.numel)], "padding")
    for index, numel in enumerate(numels):
        covered = []
        for rank in range(ranks):
            piece = layout.piece(index, rank)
            elements = range(numel)[piece.in_parameter]
            for element, at in zip(
                elements, range(layout.shard_numel)[piece.in_shard], strict=True
            ):
                position = rank * layout.shard_numel + at
                assert position == layout.offsets[index] + element
                assert owner.setdefault(position, index) == index == layout.index_at(position)
            covered += elements
        assert covered == list(range(numel))
    assert sorted(owner) == list(range(layout.numel))
    assert all(n % ALIGNMENT == 0 for n in (*layout.offsets, layout.shard_numel))
    assert layout.numel < sum(numels) + ALIGNMENT * (len(numels) + ranks)


def plan_of(model, stage=3, zero=None, **own):
    settings = load_config({"zero_optimization": {"stage": stage, **(zero or {})}, "zeroimpl": own})
    parameters = {
        p: ParameterPlan(name, tuple(p.shape), p.dtype, p.requires_grad)
        for name, p in model.named_parameters()
    }
    plan = make_plan(model, parameters, _policy(model, settings))
    planned = [parameter.name for unit in plan.units for parameter in unit.parameters]
    assert sorted(planned) == sorted(p.name for p in parameters.values() if p.numel)
    assert all(len({p.kind for p in unit.parameters}) == 1 for unit in plan.units)
    return plan


def names(plan):
    return [unit.name for unit in plan.units]


def on_meta(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def test_gpt2():
    plan = plan_of(on_meta(GPT2Config()))
    blocks = [f"transformer.h.{layer}" for layer in range(12)]
    assert names(plan) == ["(persistent)", "transformer.wte.weight", "transformer.wpe", *blocks]
    assert plan.units[1].modules == ("transformer.wte", "lm_head")
    printed = str(plan).splitlines()[2].split()
    assert printed == ["transformer.wte.weight", "38,597,376", "1", "float32", "tied"]


def test_tiny_blocks_merge():
    config = LlamaConfig(
        hidden_size=128, intermediate_size=352, num_hidden_layers=48, vocab_size=1024
    )
    plan = plan_of(on_meta(config))
    assert len(plan.units) <= 17
    assert max(unit.numel for unit in plan.units) < sum(unit.numel for unit in plan.units) / 8


def test_oversized_blocks_split():
    plan = plan_of(on_meta(MixtralConfig(num_hidden_layers=4)))
    assert {"model.layers.2.self_attn", "model.layers.2.mlp.experts"} <= set(names(plan))
    assert "model.layers.2.input_layernorm.weight" in [p.name for p in plan.units[0].parameters]


def test_a_stack_of_stacks_splits_into_blocks():
    model = nn.Sequential(*(nn.Sequential(*(Block() for _ in range(3))) for _ in range(4)))
    assert names(plan_of(model)) == [f"{i}.{j}" for i in range(4) for j in range(3)]


def test_adapters_merge_across_frozen_blocks():
    model = LanguageModel(layers=8).requires_grad_(False)
    for block in model.blocks:
        block.adapter = nn.Linear(5, 5)
    trainable = [unit for unit in plan_of(model).units if unit.trainable]
    assert [unit.name for unit in trainable] == ["blocks.0 .. blocks.7"]


@pytest.mark.parametrize("pattern", ["Block", "blocks.?"])
def test_chosen_units_are_neither_split_nor_merged(pattern):
    for sizes in ({"max_unit_size": 10}, {"min_unit_size": 10**6}):
        plan = plan_of(LanguageModel(), units=[pattern], **sizes)
        chosen = [(unit.name, unit.numel) for unit in plan.units if unit.chosen]
        assert chosen == [(f"blocks.{i}", size(Block())) for i in range(4)]


def test_what_is_persistent():
    def persistent(**options):
        units = plan_of(LanguageModel(), **options).units
        return {p.name for unit in units if unit.persistent for p in unit.parameters}

    assert len(persistent(stage=2)) == len(list(LanguageModel().parameters()))
    assert persistent(min_unit_size=500) == {"norm.weight", "norm.bias"}
    assert persistent(min_unit_size=500, zero={"param_persistence_threshold": 0}) == set()
    assert persistent(min_unit_size=500, zero={"model_persistence_threshold": 0}) == set()
    assert persistent(unsharded=["blocks.0.up.*"]) == {"blocks.0.up.weight", "blocks.0.up.bias"}

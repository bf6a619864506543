"""DeepSpeed's estimators. The expected figures are those that DeepSpeed 0.20.3 gave."""

import re
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch
from models import LanguageModel, size
from ranks import on_ranks
from torch import nn

from zeroimpl import ZeroEngine, zero
from zeroimpl.compat import estimators
from zeroimpl.compat.names import NAMES

stage2 = estimators.estimate_zero2_model_states_mem_needs
stage3 = estimators.estimate_zero3_model_states_mem_needs
GPT2, GPT2_LAYER, LLAMA_LAYER = 124_439_808, 38_597_376, 131_072_000


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (stage2, (GPT2,), (2_986_555_392, 248_879_616)),
        (stage2, (7e9, 8, 1, False), (336_000_000_000, 29_750_000_000)),
        (stage2, (7e9, 8, 2), (672_000_000_000, 14_000_000_000)),
        (stage2, (GPT2 + 1, 7, 3, False, 1.1), (3_832_746_117, 355_542_311)),
        (stage3, (GPT2, GPT2_LAYER), (3_359_874_816, 154_389_504, 154_389_504)),
        (
            stage3,
            (7e9, LLAMA_LAYER, 8, 1, False, False),
            (6_291_456_000, 16_274_288_000, 524_288_000),
        ),
        (
            stage3,
            (7e9, LLAMA_LAYER, 8, 2, True, False, False),
            (336_000_000_000, 1_399_288_000, 524_288_000),
        ),
        (stage3, (7e9, 999, 8, 49, True, True, True, 1.4), (3_599_999_999, 3_996, 3_996)),
        (stage3, (GPT2, 999, 1, 3, True, True, False), (1_119_958_272, 3_996, 3_996)),
        (stage3, (GPT2, 999, 7, 3, False, True, False), (5_226_471_936, 106_666_688, 3_996)),
    ],
)
def test_to_the_byte(function, arguments, expected):
    assert function(*arguments) == expected


def figures(printed):
    return re.findall(r"([\d.]+)GB \| +([\d.]+)GB \| (.*)", printed)


def test_the_tables(capsys):
    estimators.estimate_zero2_model_states_mem_needs_all_cold(7e9, num_gpus_per_node=8, num_nodes=2)
    assert figures(capsys.readouterr().out) == [
        ("625.85", "13.04", "offload_optimizer=cpu "),
        ("312.92", "20.37", "offload_optimizer=none"),
    ]
    estimators.estimate_zero3_model_states_mem_needs_all_cold(7e9, LLAMA_LAYER, 8, 2, 1.2)
    assert figures(capsys.readouterr().out) == [
        ("70.41", "0.49", "offload_param=cpu , offload_optimizer=cpu , zero_init=1"),
        ("250.34", "0.49", "offload_param=cpu , offload_optimizer=cpu , zero_init=0"),
        ("62.58", "1.30", "offload_param=none, offload_optimizer=cpu , zero_init=1"),
        ("250.34", "1.30", "offload_param=none, offload_optimizer=cpu , zero_init=0"),
        ("4.69", "7.82", "offload_param=none, offload_optimizer=none, zero_init=1"),
        ("250.34", "7.82", "offload_param=none, offload_optimizer=none, zero_init=0"),
    ]


def counted(model):
    """Return the total and the largest layer that the live estimators find."""
    with mock.patch.multiple(
        estimators,
        estimate_zero2_model_states_mem_needs_all_cold=(two := mock.Mock()),
        estimate_zero3_model_states_mem_needs_all_cold=(three := mock.Mock()),
    ):
        estimators.estimate_zero2_model_states_mem_needs_all_live(model, 8, 2, 1.1)
        estimators.estimate_zero3_model_states_mem_needs_all_live(model, 8, 2, 1.1)
    total, layer, *rest = three.call_args.args
    assert [*two.call_args.args] == [total, *rest] == [total, 8, 2, 1.1]
    return total, layer


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_live_counts_shared_weights_once(device):
    with torch.device(device):
        tied, untied = LanguageModel(), LanguageModel(tied=False)
    table = tied.embed.weight.numel()
    assert counted(tied) == (size(tied), table)
    assert counted(untied) == (size(tied) + table, table)
    untied.head.weight = nn.Parameter(untied.embed.weight.detach())
    assert counted(untied) == (size(tied), table)


@on_ranks(2)
def test_live_counts_a_sharded_model_and_gathers_nothing():
    expected = counted(LanguageModel())
    with zero.Init():
        built_in_shards = LanguageModel()
    assert counted(built_in_shards) == expected
    for stage in (1, 3):
        engine = ZeroEngine(LanguageModel(), {"zero_optimization": {"stage": stage}})
        assert counted(engine) == counted(engine.module) == expected
        assert not engine.stats().gathers


def test_no_gpus_is_an_error():
    with pytest.raises(ValueError, match="num_nodes must be at least 1"):
        stage3(GPT2, GPT2_LAYER, num_nodes=0)


@pytest.mark.parametrize(("stage", "module"), [(2, "stage_1_and_2"), (3, "stage3")])
def test_the_alias_has_them_where_deepspeed_does(stage, module):
    for ending in ("", "_all_cold", "_all_live"):
        name = f"estimate_zero{stage}_model_states_mem_needs{ending}"
        target = NAMES[f"deepspeed.runtime.zero.{module}"][name]
        assert resolve_name(target) is getattr(estimators, name)

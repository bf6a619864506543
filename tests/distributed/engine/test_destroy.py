"""Parameters leave their units at a cost that is linear in their number."""

from unittest import mock

import pytest
import torch
from oracle import config, sgd
from ranks import on_ranks
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.sharding import edits


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("by", ["destroy", "another engine"])
@on_ranks(1)
def test_the_cost_of_leaving_is_linear(stage, by):
    def version_reads(tensors):
        model = nn.ParameterList(nn.Parameter(torch.ones(3)) for _ in range(tensors))
        engine = ZeroEngine(model, config(stage, "bf16"), optimizer=sgd)
        with torch.no_grad():
            model[-1].add_(1)  # which must outlive the departure of its neighbours
        with mock.patch.object(edits, "version", wraps=edits.version) as version:
            engine.destroy() if by == "destroy" else ZeroEngine(model, config(2))
        assert [param.sum().item() for param in model] == [3] * (tensors - 1) + [6]
        return version.call_count

    assert 0 < version_reads(80) <= 4 * version_reads(20)

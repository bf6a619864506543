"""Every operator that torch has samples for gives the plain value with released weights.

Each sample runs from Python, and again with `__torch_function__` off, as C++ would call it.
SWEEP_SAMPLES=0 takes all samples of each operator, and not just the first few.
"""

import os
import warnings
from contextlib import nullcontext
from itertools import islice

import pytest
import torch
from oracle import config
from ranks import World, run_in
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from zeroimpl import ZeroEngine
from zeroimpl.torch_private import is_intercepted, without_overrides

SAMPLES = int(os.environ.get("SWEEP_SAMPLES", 2)) or None
UNINITIALIZED = ("empty", "new_empty", "resize_", "resize_as_")
BEYOND_THE_TENSOR = ("as_strided",)  # its samples name offsets in a storage


def can_be_weight(value):
    dense = type(value) is torch.Tensor and value.layout is torch.strided
    return dense and value.numel() > 0 and not value.is_conj() and not value.is_neg()


def outcome(function, arguments):
    first, args, kwargs = arguments
    torch.manual_seed(0)
    result = function(first, *args, **kwargs)
    return tree_map(lambda x: x.detach().clone() if torch.is_tensor(x) else x, result)


def check(function, sample):
    """Yield what became of each way of calling it."""
    arguments = sample.input, sample.args, sample.kwargs
    tensors = list(dict.fromkeys(filter(can_be_weight, tree_leaves(arguments))))
    if not tensors:
        return
    model = nn.ParameterList(nn.Parameter(tensor.clone(), False) for tensor in tensors)
    plain = [tensor.clone() for tensor in tensors]
    engine = ZeroEngine(model, config(3))

    def given(weights):
        by_id = dict(zip(map(id, tensors), weights, strict=True))
        return tree_map(lambda x: by_id.get(id(x), x), arguments)

    for below_python in (False, True):
        try:
            expected = outcome(function, given(plain))
        except Exception:
            return
        assert all(map(is_intercepted, model))
        try:
            with without_overrides() if below_python else nullcontext():
                found = outcome(function, given(model))
            torch.testing.assert_close(found, expected, equal_nan=True)
            engine.empty_partition_cache()
            torch.testing.assert_close([p.clone() for p in model], plain, equal_nan=True)
            engine.empty_partition_cache()
            yield "right"
        except AssertionError as error:
            yield f"wrong: {error}"
            return
        except RuntimeError as error:
            yield f"raises: {error}"
            return


def sweep(part, parts):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    right, others = 0, {}
    for op in op_db[part::parts]:
        if op.name.startswith((*UNINITIALIZED, *BEYOND_THE_TENSOR)):
            continue
        supported = op.supported_dtypes("cpu")
        for dtype in [d for d in (torch.float32, torch.int64, torch.cfloat) if d in supported][:1]:
            for function in filter(None, (op.op, op.inplace_variant)):
                torch.manual_seed(0)
                for sample in islice(op.sample_inputs("cpu", dtype), SAMPLES):
                    for result in check(function, sample):
                        right += result == "right"
                        if result != "right":
                            others[f"{op.name}{'' if function is op.op else '_'}"] = result[:200]
    return right, others


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "parts"), [(1, 1), (2, 8)])
def test_no_operator_reads_a_wrong_value(ranks, parts):
    """An operator is intercepted alike on any number of ranks, so two run only a part."""
    right, others = run_in(World(ranks), sweep, {"part": 0, "parts": parts}, timeout=3000)[0]
    print(right, "calls were right")
    assert right > 2000 / parts
    assert {op: why for op, why in others.items() if "in place, but an engine" not in why} == {}

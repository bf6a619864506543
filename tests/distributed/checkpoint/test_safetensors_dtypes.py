"""Every dtype that the safetensors library stores is written and read as the library does it."""

from contextlib import suppress

import pytest
import torch
from oracle import config
from ranks import on_ranks
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import nn

from zeroimpl import ZeroEngine
from zeroimpl.checkpoint.safetensors import find_tensors
from zeroimpl.zero import load_safetensors


def samples():
    """By name, a small tensor of each dtype that the library accepts."""
    found = {}
    for dtype in sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str):
        raw = torch.randint(2 if dtype == torch.bool else 64, (2, 3 * dtype.itemsize)).byte()
        with suppress(KeyError, ValueError):
            save({"tensor": raw.view(dtype)})
            found[f"of_{str(dtype).removeprefix('torch.')}"] = raw.view(dtype)
    assert {"of_float8_e4m3fnuz", "of_float8_e8m0fnu", "of_float4_e2m1fn_x2"} <= set(found)
    return found


def holding(tensors):
    model = nn.Linear(3, 2)
    for name, tensor in tensors.items():
        model.register_buffer(name, tensor)
    return model


def assert_same_bytes(found, expected):
    for name, tensor in expected.items():
        assert found(name).dtype == tensor.dtype, name
        assert torch.equal(found(name).view(torch.uint8), tensor.view(torch.uint8)), name


@on_ranks(1)
def test_the_library_reads_what_an_engine_saves(tmp_path):
    engine = ZeroEngine(holding(tensors := samples()), config(3))
    engine.save_16bit_model(tmp_path, "model.safetensors")
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert_same_bytes(file.get_tensor, tensors)


@on_ranks(1)
def test_a_model_loads_what_the_library_saves(tmp_path):
    save_file(holding(tensors := samples()).state_dict(), tmp_path / "model.safetensors")
    blanks = {k: torch.zeros_like(t.view(torch.uint8)).view(t.dtype) for k, t in tensors.items()}
    model = holding(blanks)
    assert load_safetensors(model, tmp_path) == ([], [])
    assert_same_bytes(model.get_buffer, tensors)


def test_4_bit_values_that_torch_cannot_pair_are_refused(tmp_path):
    packed = torch.zeros(2, 3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    (path := tmp_path / "odd.safetensors").write_bytes(
        save({"a": packed}).replace(b"[2,6]", b"[4,3]")
    )
    with pytest.raises(ValueError, match=r"4-bit values of shape \(4, 3\)"):
        find_tensors(path)

"""What nvcc made of the CUDA kernels in this install, and how setup.py deals with other nvccs."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from native.emulation import ROOT
from native.gpu_code import find_tool, images

ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]
KERNELS = 4 * 9 + 3 + 1  # each variant with each pair of dtypes, each dtype's squares, their total


def output_of(*command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options}
    result = subprocess.run(command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def by_kernel(marker, text):
    kernels = dict(part.split(maxsplit=1) for part in text.split(marker)[1:])
    assert len(kernels) == KERNELS
    return kernels


@pytest.fixture(scope="module")
def module():
    nvcc = find_tool("nvcc")
    if not nvcc or os.environ.get("ZEROIMPL_CUDA_ARCHS"):
        pytest.skip("needs nvcc, and the default architectures")
    if not set(ARCHITECTURES) <= set(output_of(nvcc, "--list-gpu-code").split()):
        pytest.skip("needs nvcc 12.8 or newer")
    return Path(importlib.import_module("zeroimpl.kernels._cuda").__file__)


@pytest.fixture(scope="module")
def ptx(module):
    return images(module)["compute_80"].rstrip(b"\0").decode()


def test_the_module_holds_three_architectures_and_ptx(module):
    found = images(module)
    assert set(found) == {*ARCHITECTURES, "compute_80"}
    assert all(found[name].startswith(b"\x7fELF") for name in ARCHITECTURES)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_register_spills(ptx, architecture, tmp_path):
    (tmp_path / "kernels.ptx").write_text(ptx)
    log = output_of(find_tool("ptxas"), "-v", f"-arch={architecture}", "kernels.ptx", cwd=tmp_path)
    for report in by_kernel("Compiling entry function", log).values():
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
        assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64  # 1024 threads an SM


def assert_wide(kernels, load, store):
    for name, code in kernels.items():
        counts = len(re.findall(load, code)), len(re.findall(store, code))
        if "update_kernel" in name:  # the master, and the state where that is fp32
            assert min(counts) >= (3 if "VariantIf" in name else 1), name
        elif "squares_kernel" in name:
            assert counts[0] >= 4, name


def test_the_ptx_moves_128_bits_at_a_time(ptx):
    wide = r"\.global(?:\.nc)?\.(?:v4\.[bfu]32|v2\.[bu]64)"
    assert_wide(by_kernel(".entry", ptx), f"ld{wide}", f"st{wide}")


def test_the_machine_code_moves_128_bits_at_a_time(module, tmp_path):
    if not (nvdisasm := find_tool("nvdisasm")):
        pytest.skip("needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    for architecture in ARCHITECTURES:
        (cubin := tmp_path / architecture).write_bytes(images(module)[architecture])
        code = output_of(nvdisasm, "--print-code", "--no-dataflow", cubin)
        assert f".target\t{architecture}" in code
        assert_wide(by_kernel(".section\t.text.", code), r"LDG\.E\.128", r"STG\.E\.128")


def test_the_arithmetic_is_correctly_rounded_and_has_no_atomics(ptx):
    operations = re.findall(r"\b(?:add|sub|mul|div|sqrt|rsqrt|rcp|fma|mad)[.\w]*\.f32", ptx)
    assert set(operations) == {f"{name}.rn.f32" for name in ("add", "sub", "mul", "div", "sqrt")}
    assert not re.search(r"\b(atom|red)\.|\.ftz", ptx)


def test_the_module_needs_neither_torch_nor_a_cuda_library(module):
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "--dynamic", module))
    assert needed and not [name for name in needed if re.search("cuda|torch|c10", name)]
    assert " cuda" not in output_of("nm", "--dynamic", "--defined-only", module)


def test_the_module_imports_and_raises_without_a_gpu(module):
    script = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_cuda", sys.argv[1])
cuda = importlib.util.module_from_spec(spec)
spec.loader.exec_module(cuda)
for call in (
    lambda: cuda.check_device(0),
    lambda: cuda.update([], 0, 0),
    lambda: cuda.squared_norm(0, 0, 0, 8, 8, 0, 0),
    lambda: cuda.squared_norm(0, 0, 4, 8, 8, 0, 0),
    lambda: cuda.update([(0, 0, 0, 0, 0, 4, 0, 0, 0, 0, False, 0, [0.0] * 10)], 0, 0),
    lambda: cuda.update([(8, 8, 8, 8, 0, 2**60, 0, 0, 0, 0, False, 0, [0.0] * 10)], 0, 0),
):
    try:
        call()
    except Exception as error:
        print(repr(error))
"""
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    errors = output_of(sys.executable, "-c", script, module, env=hidden).splitlines()
    expected = ["RuntimeError.*cudaError"] * 3 + ["ValueError.*null"] * 2 + ["ValueError.*long"]
    for pattern, error in zip(expected, errors, strict=True):
        assert re.match(pattern, error)


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """The names in setup.py, on a machine whose nvcc stops at sm_90."""
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho sm_70 sm_80 sm_90\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("ZEROIMPL_CUDA_ARCHS", raising=False)
    return runpy.run_path(str(ROOT / "setup.py"))


def test_an_older_nvcc_builds_the_architectures_that_it_knows(setup, capsys):
    assert setup["configure_cuda"]().gpu_code == "-arch=compute_80 -code=compute_80,sm_80,sm_90"
    assert "cannot compile for sm_100" in capsys.readouterr().err


def test_the_architectures_can_be_chosen(setup, monkeypatch):
    monkeypatch.setenv("ZEROIMPL_CUDA_ARCHS", "90,70")
    assert setup["configure_cuda"]().gpu_code == "-arch=compute_70 -code=compute_70,sm_70,sm_90"
    monkeypatch.setenv("ZEROIMPL_CUDA_ARCHS", "120")
    with pytest.raises(setup["NoCuda"], match="cannot compile for sm_120"):
        setup["configure_cuda"]()
    monkeypatch.setenv("ZEROIMPL_CUDA_ARCHS", "9.0")
    with pytest.raises(SystemExit, match="a list such as"):
        setup["configure_cuda"]()


def test_an_nvcc_that_is_missing_or_cannot_start_is_a_reason(setup, tmp_path, monkeypatch):
    (tmp_path / "bin" / "nvcc").write_bytes(b"\0")
    with pytest.raises(setup["NoCuda"], match=r"nvcc failed \(.*Exec format"):
        setup["configure_cuda"]()
    monkeypatch.setattr("shutil.which", lambda _: None)
    with pytest.raises(setup["NoCuda"], match="nvcc was not found"):
        setup["configure_cuda"]()

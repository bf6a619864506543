"""One x86-64 build must run on every x86-64 processor."""

import shutil
import subprocess

import pytest
from native import emulation
from native.cases import ADAMW, assert_same_buffers, random_buffers

from zeroimpl.kernels import Segment, fused_step, squared_norm


@pytest.fixture(scope="module")
def unoptimised():
    """Nothing is inlined here, so whatever could leak out of a path's file does."""
    emulation.require_x86()
    return emulation.build("x86", emulation.X86_OBJECTS, flags="-O0")


@pytest.mark.parametrize("path", ["avx2", "avx512"])
def test_a_path_exports_no_code(unoptimised, path):
    command = ["nm", "--defined-only", "--extern-only", "--demangle", unoptimised / f"{path}.o"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split(maxsplit=2)[2] for line in lines] == [f"zeroimpl::{path}_path"]


@pytest.mark.parametrize(
    ("cpu", "paths"),
    [("Nehalem", ["scalar"]), ("SandyBridge", ["scalar"]), ("Haswell", ["avx2", "scalar"])],
)
def test_an_older_processor_gets_a_path_it_can_run(unoptimised, cpu, paths):
    emulation.require(shutil.which("qemu-x86_64"), "qemu-user")
    command = ["qemu-x86_64", "-cpu", cpu, str(unoptimised / "driver")]
    assert subprocess.check_output(command, text=True).split() == paths

    actual, expected = random_buffers(77), random_buffers(77)
    with emulation.emulated([*command, paths[0]]):
        fused_step(*actual, [Segment(0, 77, 0, 1)], [ADAMW])
        norm = squared_norm(actual.master)
    fused_step(*expected, [Segment(0, 77, 0, 1)], [ADAMW])
    assert_same_buffers(actual, expected)
    assert norm == squared_norm(expected.master)

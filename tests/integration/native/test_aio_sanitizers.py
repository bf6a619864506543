"""The I/O engine alone, with faults injected, under the compiler's sanitizers."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from native.emulation import ROOT, require

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

WRAPPED = ["io_submit", "io_getevents", "pread", "pwrite"]


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_engine_is_clean(sanitizers, tmp_path):
    require(shutil.which("g++"), "g++")
    require(Path("/usr/include/libaio.h").exists(), "libaio-dev")
    program = tmp_path / "aio_stress"
    flags = ["-std=c++17", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'csrc'}"]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    libraries = ["-laio", *(f"-Wl,--wrap={name}" for name in WRAPPED)]
    source = ROOT / "tests/support/native/aio_stress.cpp"
    subprocess.run(["g++", *flags, source, "-o", program, *libraries], check=True)

    # Older sanitizers cannot start in the widely randomised address space of newer kernels.
    fixed = ["setarch", platform.machine(), "--addr-no-randomize"]
    if not shutil.which("setarch") or subprocess.run([*fixed, "true"]).returncode:
        fixed = []
    result = subprocess.run(
        [*fixed, program, tmp_path], capture_output=True, text=True, timeout=600
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "passed\n", "")

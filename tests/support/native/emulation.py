"""Builds driver.cpp around the kernels' sources, and offers it in place of the native module."""

import ctypes
import fcntl
import os
import platform
import shutil
import struct
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from zeroimpl.kernels import _native
from zeroimpl.kernels.tensors import DTYPE_CODES, Row

ROOT = Path(__file__).resolve().parents[3]
X86_OBJECTS = ["scalar.o", "avx2.o", "avx512.o"]

ITEM_SIZES = {code: dtype.itemsize for dtype, code in DTYPE_CODES.items()}
_REQUEST = struct.Struct("<13Q10f")

_BUILD_FILE = """\
cxx = {compiler}
csrc = ../../csrc
extra_flags = {flags}
include $csrc/objects.ninja
rule link
  command = $cxx $in -o $out -pthread {link_flags}
build driver.o: compile ../../tests/support/native/driver.cpp
build driver: link {objects}
{overrides}
"""


def require(available: object, package: str) -> None:
    """Skip for want of a Debian package, except in CI, which must have them all."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the package {package}")


def require_x86() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("needs an x86-64 Linux host")


def build(
    name: str,
    objects: Sequence[str],
    *,
    main: Sequence[str] = ("driver.o", "kernels.o"),
    compiler: str = "g++",
    flags: str = "",
    link_flags: str = "",
    overrides: str = "",
) -> Path:
    """Build the driver with the product's own rules, and return its directory."""
    ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    require(ninja, "ninja-build")
    require(shutil.which(compiler), compiler)
    directory = ROOT / "build" / f"driver.{name}"
    directory.mkdir(parents=True, exist_ok=True)
    text = _BUILD_FILE.format(
        compiler=compiler,
        flags=flags,
        link_flags=link_flags,
        objects=" ".join([*main, *objects]),
        overrides=overrides,
    )
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Parallel test workers share one build.
        (directory / "build.ninja").write_text(text)
        subprocess.run([str(ninja), "-C", str(directory), "driver"], check=True)
    return directory


def neon_command() -> list[str]:
    """The NEON path, cross-compiled and run on the oldest AArch64 core that QEMU has."""
    require(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
    require(shutil.which("qemu-aarch64"), "qemu-user")
    objects = ["scalar.o", "neon.o"]
    directory = build("neon", objects, compiler="aarch64-linux-gnu-g++", link_flags="-static")
    return ["qemu-aarch64", "-cpu", "cortex-a53", str(directory / "driver"), "neon"]


def portable_avx512_command() -> list[str]:
    """The AVX-512 path with its intrinsics in portable C. QEMU has no AVX-512."""
    require_x86()
    require(Path("/usr/include/simde").is_dir(), "libsimde-dev")
    directory = build(
        "avx512",
        ["scalar.o", "avx2.o", "portable.o"],
        flags="-O1 '-D__builtin_cpu_supports(feature)=1'",
        overrides="build portable.o: compile $csrc/cpu/avx512.cpp\n"
        "  instructions = -I../../tests/support/native/portable -Wno-psabi",
    )
    return [str(directory / "driver"), "avx512"]


def arrays_of(row: Row) -> list[tuple[int, int]]:
    """The address and the bytes of each array of a row. An absent one has none."""
    grad, weight, state = (ITEM_SIZES[code] for code in row[6:9])
    pairs = zip(row[:5], (4, grad, state, state, weight), strict=True)
    return [(address, row[5] * size if address else 0) for address, size in pairs]


class Pipe:
    """Requests to a driver, and its replies."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._requests, self._replies = process.stdin, process.stdout

    def send(self, request: bytes, arrays: Sequence[tuple[int, int]] = ()) -> None:
        self._requests.write(request + b"".join(ctypes.string_at(*array) for array in arrays))
        self._requests.flush()

    def receive(self, size: int) -> bytes:
        reply = self._replies.read(size)
        assert len(reply) == size, "the driver died"
        return reply


class Driver(Pipe):
    """The two kernels of `_native`, with the memory copied to another process and back."""

    def update(self, path: str, rows: Sequence[Row], threads: int) -> None:
        for row in rows:
            master, grad, *optional = arrays_of(row)
            written = [master, *optional]
            present = (bool(address) for address, _ in written)
            request = _REQUEST.pack(True, threads, *row[5:-1], *present, *row[-1])
            self.send(request, [grad, *written])
            for address, size in written:
                ctypes.memmove(address, self.receive(size), size)

    def squared_norm(self, path: str, data: int, dtype: int, length: int, threads: int) -> float:
        request = _REQUEST.pack(False, threads, length, dtype, *[0] * 19)
        self.send(request, [(data, length * ITEM_SIZES[dtype])])
        return struct.unpack("<d", self.receive(8))[0]


@contextmanager
def emulated(command: Sequence[str]) -> Iterator[None]:
    """Send every native kernel call to the driver that `command` starts."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        driver = Driver(process)
        with mock.patch.multiple(_native, update=driver.update, squared_norm=driver.squared_norm):
            yield
    assert process.returncode == 0

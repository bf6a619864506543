"""Passes CPU tensors off as a GPU's, and runs the CUDA kernels on them in cuda_driver.cpp."""

import ctypes
import platform
import shutil
import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import zeroimpl.kernels
from native.emulation import ITEM_SIZES, Pipe, arrays_of, build
from zeroimpl.kernels import cuda

DEVICE, STREAM = 3, 0x7F0012345678

_OBJECT = """\
build cuda_driver.o: compile ../../tests/support/native/cuda_driver.cpp
  instructions = -I../../tests/support/native/emulated
"""


@cache
def command() -> list[str]:
    """The driver under sanitizers, which also catch a misaligned pack."""
    sanitizers = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    directory = build(
        "cuda",
        [],
        main=["cuda_driver.o"],
        flags=f"-O0 -g1 {sanitizers}",
        link_flags=sanitizers,
        overrides=_OBJECT,
    )
    # Older sanitizers cannot start in the widely randomised address space of newer kernels.
    fixed = ["setarch", platform.machine(), "--addr-no-randomize"]
    if not shutil.which("setarch") or subprocess.run([*fixed, "true"]).returncode:
        fixed = []
    return [*fixed, str(directory / "driver")]


def _numbers(*numbers: int) -> bytes:
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def _array(address: int, size: int) -> bytes:
    return _numbers(address % 16, size) + ctypes.string_at(address, size)


class Driver(Pipe):
    """The functions of `_cuda`. `launches` counts those of the last call."""

    NORM_SCRATCH = 0  # The other process has its own.

    def check_device(self, device: int) -> None:
        assert device == DEVICE

    def update(self, rows: Sequence[Any], device: int, stream: int) -> None:
        request, arrays = [_numbers(True, device, stream, len(rows))], []
        for row in rows:
            request += [_array(*array) for array in arrays_of(row)]
            request += [_numbers(*row[5:-1]), struct.pack("<10f", *row[-1])]
            arrays += arrays_of(row)
        self.send(b"".join(request))
        for address, size in arrays:
            ctypes.memmove(address, self.receive(size), size)
        self._finish()

    def squared_norm(
        self, data: int, dtype: int, length: int, scratch: int, total: int, device: int, stream: int
    ) -> None:
        array = _array(data, length * ITEM_SIZES[dtype])
        self.send(_numbers(False, device, stream) + array + _numbers(dtype, length))
        ctypes.memmove(total, self.receive(8), 8)
        self._finish()

    def _finish(self) -> None:
        self.launches, *place = struct.unpack("<3Q", self.receive(24))
        assert not self.launches or place == [DEVICE, STREAM]


@contextmanager
def pretend_gpu() -> Iterator[None]:
    """Every tensor says that it is on GPU number `DEVICE`, whose current stream is `STREAM`."""
    with (
        mock.patch.multiple(torch.Tensor, is_cuda=True, get_device=lambda _: DEVICE),
        mock.patch.multiple(
            torch.cuda,
            device=mock.MagicMock(),
            current_stream={DEVICE: SimpleNamespace(cuda_stream=STREAM)}.get,
            get_device_capability={DEVICE: (7, 5)}.get,
        ),
        mock.patch.multiple(
            cuda,
            _runs_kernels=cache(cuda._runs_kernels.__wrapped__),
            _warn_once=cache(cuda._warn_once.__wrapped__),
        ),
    ):
        yield


@contextmanager
def emulated_gpu() -> Iterator[Driver]:
    with subprocess.Popen(command(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        driver = Driver(process)
        with pretend_gpu(), mock.patch.object(zeroimpl.kernels, "_cuda", driver, create=True):
            yield driver
    assert process.returncode == 0

"""`GdsFile`: transfers between a swap file and device memory, through `torch.cuda.gds`.

They block the calling thread, hold the GIL, and know nothing of streams. The caller must first make
the host wait for all work on the buffer.

Note [Short transfers]
    cuFile returns how many bytes it has moved, and torch drops that number unless it is negative.
    So each transfer first puts a random marker at the end of its target, and has failed if the
    marker is still there afterwards.
"""

import contextlib
import errno
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.cuda import gds

from zeroimpl.aio.backend import ALIGNMENT, warn_once
from zeroimpl.aio.request import check_process
from zeroimpl.aio.swap_file import SwapFile
from zeroimpl.device.device import Device
from zeroimpl.device.memory import aligned_buffer, outside_inference_mode

CHUNK = 2**24
"""The most bytes in one call, which bounds how long other threads wait for the GIL."""
SCRATCH_BYTES = 3 * ALIGNMENT
DRIVER = "/proc/driver/nvidia-fs"
COMPATIBILITY_VARIABLE = "CUFILE_ALLOW_COMPAT_MODE"
_MARKER_BYTES = 16
_CHECK_THE_DISK = (
    "Choose an nvme_path on a file system that `gdscheck -p` lists as supported, such as ext4 or "
    "XFS on a local NVMe disk (cufile.log has cuFile's own reasons)"
)


def gds_unavailable(cause: str, remedy: str) -> OSError:
    message = f"aio.use_gds is set, but {cause}. {remedy}, or remove aio.use_gds."
    return OSError(errno.ENOTSUP, message)


class GdsBuffer:
    """Device memory that starts on a block, and is registered with cuFile for as long as it lives.

    torch passes cuFile no offset into a buffer, so each chunk is registered by itself.
    """

    def __init__(self, memory: Tensor) -> None:
        """`memory` is bytes on the device, of which `ALIGNMENT` are lost to the alignment."""
        start = memory.storage_offset() + -memory.data_ptr() % ALIGNMENT
        storage = memory.untyped_storage()[start : start + len(memory) - ALIGNMENT]
        with outside_inference_mode():
            self.tensor = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(storage)
        registered: list[UntypedStorage] = []
        undo = gds.gds_deregister_buffer
        weakref.finalize(self, _deregister, undo, registered, os.getpid()).atexit = False
        try:
            for at in range(start, start + len(self.tensor), CHUNK):
                chunk = memory.untyped_storage()[at : min(at + CHUNK, start + len(self.tensor))]
                gds.gds_register_buffer(chunk)
                registered.append(chunk)
        except RuntimeError as error:
            warn_once(
                f"GPUDirect Storage could not register a buffer ({error}), so cuFile copies "
                "through device memory of its own, which is slower. The GPU's BAR1 may be full."
            )


def _deregister(undo: Callable[[Any], None], chunks: list[UntypedStorage], process: int) -> None:
    while chunks and os.getpid() == process:
        undo(chunks.pop())


class GdsFile:
    """A second way into a `SwapFile`, from a GPU. It serves one thread, until `close`.

    Offsets and lengths are multiples of `ALIGNMENT`, and lie in reserved space. Nothing orders its
    transfers with those of the swap file, so the caller waits for any that overlap.
    """

    def __init__(self, file: SwapFile, device: Device, scratch: Tensor) -> None:
        """Try the unused `file` out, and raise an OSError that says what the machine lacks.

        It keeps `scratch`, which is `SCRATCH_BYTES` on the device, for Note [Short transfers].
        """
        self._directory, self._device, self._process = file.directory, device, os.getpid()
        self._file: gds.GdsFile | None = _open(file, device)
        _open_files.add(self)
        self._stream = device.new_stream()  # which never waits for the model's kernels
        self._marker, self._seen = bytearray(os.urandom(_MARKER_BYTES)), bytearray(_MARKER_BYTES)
        try:
            device.synchronize(device.mark())  # a kernel may still use the memory of `scratch`
            aligned = scratch[-scratch.data_ptr() % ALIGNMENT :]
            self._marked, self._read_back = aligned.split(ALIGNMENT)[:2]
            self._mark(self._marked)
            self._try_out(file)
        except BaseException:
            self.close()
            raise

    def buffer(self, memory: Tensor) -> GdsBuffer:
        return GdsBuffer(memory)

    def read(self, offset: int, buffer: Tensor) -> None:
        """Fill `buffer`, which is bytes on the device. Raises OSError unless all were moved."""
        for at, chunk in _chunks(offset, buffer):
            with self._moving("read", at, chunk) as file:
                self._load(file, at, chunk, "the file ends before the range does")

    def write(self, offset: int, buffer: Tensor) -> None:
        for at, chunk in _chunks(offset, buffer):
            with self._moving("write", at, chunk) as file:
                last_block = at + len(chunk) - ALIGNMENT
                file.save_storage(_storage(self._marked), last_block)
                file.save_storage(_storage(chunk), at)
                self._load(file, last_block, self._read_back, "the disk may be full")

    def close(self) -> None:
        self._file = None  # torch closes it with its last reference

    def _load(self, file: gds.GdsFile, offset: int, target: Tensor, hint: str) -> None:
        """Read, and raise if the target then ends in the marker: see Note [Short transfers]."""
        self._mark(target)
        file.load_storage(_storage(target), offset)
        self._copy(torch.frombuffer(self._seen, dtype=torch.uint8), target[-_MARKER_BYTES:])
        if self._seen == self._marker:
            raise RuntimeError(f"it came up short; {hint}")

    def _mark(self, target: Tensor) -> None:
        self._copy(target[-_MARKER_BYTES:], torch.frombuffer(self._marker, dtype=torch.uint8))

    def _copy(self, target: Tensor, source: Tensor) -> None:
        with self._device.using(self._stream):
            target.data.copy_(source, non_blocking=True)
            self._device.synchronize(self._device.mark())

    @contextlib.contextmanager
    def _moving(self, verb: str, offset: int, chunk: Tensor) -> Iterator[gds.GdsFile]:
        check_process(self._process)
        if self._file is None:
            raise ValueError(f"The swap file in {self._directory} is closed.")
        try:
            yield self._file
            return
        except RuntimeError as error:
            cause = _first_line(error)  # its traceback would keep torch's file open
        raise OSError(
            errno.EIO,
            f"Could not {verb} {len(chunk):,} bytes at offset {offset:,} of the swap file in "
            f"{self._directory} with GPUDirect Storage: {cause}.",
        )

    def _try_out(self, file: SwapFile) -> None:
        """Send a block from the host through the file to the device, and back through the next."""
        sent, received = aligned_buffer(ALIGNMENT), aligned_buffer(ALIGNMENT)
        sent.numpy()[:] = bytearray(os.urandom(ALIGNMENT))
        file.reserve(0, 2 * ALIGNMENT)
        file.write(0, sent).wait()
        try:
            self.read(0, self._read_back)
            with self._moving("write", ALIGNMENT, self._read_back) as direct:
                direct.save_storage(_storage(self._read_back), ALIGNMENT)
        except OSError as error:
            cause = f"a trial has failed. {error.strerror}".rstrip(".")
            raise gds_unavailable(cause, _CHECK_THE_DISK) from None
        file.read(ALIGNMENT, received).wait()
        if not torch.equal(sent, received):
            cause = f"a block came back changed from the swap file in {self._directory}"
            raise gds_unavailable(cause, _CHECK_THE_DISK)


def _open(file: SwapFile, device: Device) -> gds.GdsFile:
    """Open the swap file again for cuFile, which must not fall back on copies through the host."""
    if device.type != "cuda":
        cause = f"this rank runs on {device.type}, and GPUDirect Storage needs a CUDA GPU"
        raise gds_unavailable(cause, "Run on one")
    if not file.direct:
        cause = f"the file system of {file.directory} refuses O_DIRECT"
        raise gds_unavailable(cause, _CHECK_THE_DISK)
    is_users_choice = COMPATIBILITY_VARIABLE in os.environ
    if not is_users_choice and not os.path.exists(DRIVER):
        raise gds_unavailable(
            f"the nvidia-fs driver is not loaded (there is no {DRIVER})",
            "Install nvidia-gds and run `modprobe nvidia_fs`, set "
            f"{COMPATIBILITY_VARIABLE}=false if cuFile uses the kernel's P2PDMA in its place",
        )
    os.environ.setdefault(COMPATIBILITY_VARIABLE, "false")  # cuFile reads it with its first file
    try:
        return gds.GdsFile(f"/proc/self/fd/{file.fileno()}", os.O_RDWR)
    except (RuntimeError, OSError) as error:
        reason = _first_line(error)
    finally:
        if not is_users_choice:
            del os.environ[COMPATIBILITY_VARIABLE]
    if "not supported on this platform" in reason:
        cause = f"torch {torch.__version__} was built without cuFile"
        raise gds_unavailable(cause, "Install a CUDA build of torch for Linux")
    cause = f"cuFile refuses the swap file in {file.directory} ({reason})"
    raise gds_unavailable(cause, _CHECK_THE_DISK)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _chunks(offset: int, buffer: Tensor) -> Iterator[tuple[int, Tensor]]:
    return ((offset + at, buffer[at : at + CHUNK]) for at in range(0, len(buffer), CHUNK))


def _storage(tensor: Tensor) -> Any:
    """Return a storage of just this tensor's bytes, since torch moves all of a storage."""
    start = int(tensor.storage_offset())
    return tensor.untyped_storage()[start : start + len(tensor)]


_open_files: weakref.WeakSet[GdsFile] = weakref.WeakSet()


def _in_forked_child() -> None:
    """A child must neither call cuFile nor keep the file's space: see Note [Forks]."""
    for file in list(_open_files):
        if file._file is not None:
            file._file.handle = None  # so that torch only closes the descriptor
        file.close()
    _open_files.clear()


os.register_at_fork(after_in_child=_in_forked_child)

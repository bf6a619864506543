"""The checks that import torch or native code. The plain doctor runs them in a child process."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module, metadata
from logging.handlers import BufferingHandler
from typing import NamedTuple

from zeroimpl.tools.doctor.finding import REINSTALL, Finding, failure, ok, warning

Findings = Iterator[Finding]


def _requirements(nvme_path: str) -> Findings:
    from packaging.requirements import Requirement

    met, unmet = [], []
    for wanted in map(Requirement, metadata.requires("zeroimpl") or ()):
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        try:
            version = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            unmet.append((f"{wanted.name} is missing", wanted))
            continue
        if wanted.specifier.contains(version, prereleases=True):
            met.append(f"{wanted.name} {version}")
        else:
            unmet.append((f"{wanted.name} {version} is not supported", wanted))
    yield ok("requirements", ", ".join(met))
    for detail, wanted in unmet:
        yield failure("requirements", detail, f"Run `pip install '{wanted}'`.")


def _torch(nvme_path: str) -> Findings:
    import torch
    import torch.distributed as dist

    if dist.is_available() and dist.is_gloo_available():
        yield ok("torch", f"{torch.__version__}, with gloo")
    else:
        detail = f"{torch.__version__} has no gloo, which ranks need beside NCCL too"
        yield failure("torch", detail, "Install an official build of torch.")


def _engine(nvme_path: str) -> Findings:
    import_module("zeroimpl.engine.engine")
    from zeroimpl.device.available import available_host_bytes
    from zeroimpl.launch.resources import usable_cores

    room = f"{usable_cores()} core(s) and {available_host_bytes() / 2**30:,.1f} GiB of host memory"
    yield ok("engine", f"it imports, and may use {room}")


def _cpu_kernels(nvme_path: str) -> Findings:
    from zeroimpl.kernels import vector_path, vector_paths

    yield _compare_adam("CPU kernels", "cpu")
    if vector_path() == "scalar":
        remedy = (
            "An update on the CPU is slower without AVX2 or NEON. In a virtual machine, pass the "
            "host's processor through."
        )
        yield warning("vector path", "scalar", remedy)
    else:
        yield ok("vector path", f"{vector_path()}, of {', '.join(vector_paths())}")


def _libaio(nvme_path: str) -> Findings:
    from zeroimpl.aio.backend import start_engine
    from zeroimpl.config.offload import Aio

    with _warnings() as messages, tempfile.TemporaryFile() as file:
        engine, backend = start_engine(file.fileno(), Aio(), direct=True)
        engine.close()
    if backend == "libaio":
        yield ok("libaio", "it loads, and the kernel allows it")
    yield from (_as_warning("libaio", message) for message in messages)


def _disk(nvme_path: str) -> Findings:
    from zeroimpl.aio import SwapFile, aligned_buffer
    from zeroimpl.aio.bandwidth import random_buffer
    from zeroimpl.config.offload import Aio

    written, read = random_buffer(2**20), aligned_buffer(2**20)
    with _warnings() as messages, SwapFile(nvme_path, Aio()) as file:
        file.write(0, written).wait()
        file.read(0, read).wait()
    yield from (_as_warning("disk", message) for message in messages)
    if written.equal(read):
        free = shutil.disk_usage(nvme_path).free / 2**30
        yield ok("disk", f"{nvme_path} swaps on {file.backend}, and has {free:,.1f} GiB free")
    else:
        yield failure("disk", f"{nvme_path} gave back other bytes", "Do not use this disk.")


def _cuda(nvme_path: str) -> Findings:
    import torch

    if not torch.cuda.is_available():
        yield _without_gpu(torch.version.cuda)
        return
    yield ok("CUDA", f"{torch.version.cuda or f'ROCm {torch.version.hip}'} in torch")
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        size = f"{card.total_memory / 2**30:.0f} GiB"
        yield ok(f"GPU {index}", f"{card.name}, sm_{card.major}{card.minor}, {size}")
        yield cuda_kernels(index)


def cuda_kernels(index: int) -> Finding:
    from zeroimpl.kernels import cuda_obstacle

    if obstacle := cuda_obstacle(index):
        return warning("CUDA kernels", "torch's slower operations stand in", obstacle)
    return _compare_adam("CUDA kernels", f"cuda:{index}")


def _without_gpu(built_for: str | None) -> Finding:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ok("CUDA", "CUDA_VISIBLE_DEVICES hides any GPU, so ranks run on the CPU")
    if not shutil.which("nvidia-smi"):
        return ok("CUDA", "no GPU, so ranks run on the CPU")
    if built_for is None:
        detail = "this host has NVIDIA's driver, but torch is built for the CPU alone"
        return warning("CUDA", detail, "Install a CUDA build of torch.")
    remedy = (
        f"Check that `nvidia-smi` lists a GPU and CUDA {built_for} or later, and that "
        "CUDA_VISIBLE_DEVICES names it. Start a container with --gpus all."
    )
    return warning("CUDA", f"torch is built for CUDA {built_for}, but finds no GPU", remedy)


def _nccl(nvme_path: str) -> Findings:
    import torch
    import torch.distributed as dist

    if dist.is_nccl_available():
        version = ".".join(map(str, import_module("torch.cuda.nccl").version()))
        settings = sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith("NCCL_"))
        yield ok("NCCL", ", ".join([version, *settings]))
    elif torch.cuda.is_available():
        yield failure("NCCL", "this torch has none", "Install an official Linux build of torch.")
    else:
        yield ok("NCCL", "this torch has none, and CPU ranks need none")


def _compare_adam(subject: str, device: str) -> Finding:
    """Check one update by the kernel against a formula: Adam's first step is lr * sign(g)."""
    import torch

    from zeroimpl.kernels import AdamSettings, Segment, fused_step, squared_norm

    weight = torch.linspace(-1, 1, 1003, device=device)
    gradient = 2 * weight.flip(0).sign() + 1
    expected = weight - 0.1 * gradient.sign()
    moments = torch.zeros_like(weight), torch.zeros_like(weight)
    settings = AdamSettings(0.1, 0.9, 0.999, eps=1e-8, weight_decay=0, decoupled=True)
    fused_step(weight, gradient, *moments, None, [Segment(0, len(weight), 0, 1)], [settings])
    norm = float(squared_norm(gradient))
    if weight.allclose(expected, atol=1e-6) and norm == gradient.square().sum().item():
        return ok(subject, "Adam and the gradient norm are right")
    return failure(subject, "Adam or the gradient norm is wrong", f"Unset CXXFLAGS. {REINSTALL}")


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    """Collect the warnings that zeroimpl logs, which already name a cause and a remedy."""
    messages: list[str] = []
    logger, handler = logging.getLogger("zeroimpl"), BufferingHandler(capacity=100)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]


def _as_warning(subject: str, message: str) -> Finding:
    detail, _, remedy = message.partition(". ")
    return warning(subject, detail, remedy)


class Probe(NamedTuple):
    check: Callable[[str], Findings]
    remedy: str
    """What to suggest if the check itself raises, crashes or hangs."""


_DRIVER = "Check that `nvidia-smi` works, and that the driver suits this build of torch."
PROBES = {
    "requirements": Probe(_requirements, "Install zeroimpl with pip, without --no-deps."),
    "torch": Probe(_torch, "Reinstall torch, and check that `python -c 'import torch'` works."),
    "engine": Probe(_engine, f"Install what is missing, if that is a requirement. {REINSTALL}"),
    "CPU kernels": Probe(_cpu_kernels, REINSTALL),
    "libaio": Probe(_libaio, REINSTALL),
    "disk": Probe(_disk, "Name a directory on a local disk, with room and the right to write."),
    "CUDA": Probe(_cuda, _DRIVER),
    "NCCL": Probe(_nccl, "Reinstall torch, and take any other NCCL off LD_LIBRARY_PATH."),
}

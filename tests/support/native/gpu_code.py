"""Finds CUDA's tools, and reads the GPU code that a module holds."""

import os
import shutil
import struct
import sysconfig
from pathlib import Path

_FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic, version, size of the header
_KINDS = {1: "compute", 2: "sm"}


def find_tool(name: str) -> str | None:
    """Look where setup.py does, and where NVIDIA's wheels install."""
    toolkits = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    first, *rest = [*toolkits, *Path(sysconfig.get_path("platlib")).glob("nvidia/cu[0-9]*")]
    candidates = [f"{first}/bin/{name}", name, *(f"{folder}/bin/{name}" for folder in rest)]
    return next(filter(None, map(shutil.which, candidates)), None)


def images(module: Path) -> dict[str, bytes]:
    """The kernels' machine code and PTX, by names such as `sm_90` and `compute_80`."""
    found = {}
    for fat_binary in module.read_bytes().split(_FAT_BINARY)[1:]:
        position, end = 8, 8 + struct.unpack_from("<Q", fat_binary)[0]
        while position < end <= len(fat_binary):
            kind, header, size, number = struct.unpack_from("<H2xIQ12xI", fat_binary, position)
            image = fat_binary[position + header : position + header + size]
            if b"update_kernel" in image:
                found[f"{_KINDS[kind]}_{number}"] = image
            position += header + size
    return found

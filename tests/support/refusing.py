"""Making a system call fail, as a container's seccomp profile or a file system would."""

import ctypes
import platform
import struct

_NUMBERS = {
    "io_setup": {"x86_64": 206, "aarch64": 0},
    "fallocate": {"x86_64": 285, "aarch64": 47},
}


def refuse(call, code):
    """From now on, the call fails with this errno in the current thread and those it starts."""
    rules = [
        (0x20, 0, 0, 0),  # Load the call's number.
        (0x15, 0, 1, _NUMBERS[call][platform.machine()]),  # Unless it is this one, skip a rule.
        (0x06, 0, 0, 0x0005_0000 | code),  # Fail.
        (0x06, 0, 0, 0x7FFF_0000),  # Allow.
    ]
    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(packed))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(filter_mode), program) == 0

"""Types of command-line arguments, for argparse."""

import math
import os
import re
from argparse import ArgumentTypeError

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def byte_count(text: str) -> int:
    """Parse a size such as 4096, 512M or 1.5GiB. The units are powers of 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.upper())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size such as 512M or 4G")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def duration(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def existing_directory(text: str) -> str:
    if not os.path.isdir(text):
        problem = "is not a directory" if os.path.exists(text) else "does not exist"
        raise ArgumentTypeError(f"{text!r} {problem}")
    return text

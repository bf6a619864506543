"""Letting Accelerate, and so `Trainer`, open every config file that zeroimpl can.

Accelerate parses the file itself, as strict JSON, long before it calls `deepspeed.initialize`. A
comment would end the job there, with a `JSONDecodeError` that names neither the file nor a remedy.
So under the alias, such a file is read by zeroimpl, and Accelerate gets the resulting dict.
"""

import json
import os
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any


def extend_reader(module: ModuleType) -> None:
    """Wrap the constructor of the class that all of Accelerate's and Transformers' configs use."""
    original = module.HfDeepSpeedConfig.__init__

    @wraps(original)
    def read(self: Any, config_file_or_dict: Any) -> None:
        original(self, _readable(config_file_or_dict))

    module.HfDeepSpeedConfig.__init__ = read


def _readable(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return source
    try:
        json.loads(Path(source).read_text(encoding="utf-8"))
    except ValueError:
        from zeroimpl.config import read_config  # here, since every process imports this module
        from zeroimpl.config.tidy import tidy

        return tidy(read_config(source))
    return source

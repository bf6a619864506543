"""Turn the alias on in every Python process of a job under `zeroimpl run --as-deepspeed`.

The launcher puts this directory on PYTHONPATH, so Python imports this file as it starts. That
covers a rank, the workers that it spawns, and a Python that a shell script starts.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _run_shadowed_sitecustomize() -> None:
    """Run the user's or the system's own `sitecustomize`, which this file shadows."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def _activate() -> None:
    if not find_spec("zeroimpl"):  # a tool with a Python of its own
        if find_spec("deepspeed"):
            sys.stderr.write(f"--as-deepspeed: {sys.executable} has DeepSpeed, and no zeroimpl.\n")
        return
    try:
        from zeroimpl.compat import activate

        activate()
    except Exception as error:  # Python would go on, and the script might train on DeepSpeed
        sys.stderr.write(f"--as-deepspeed failed in {sys.executable}: {error!r}\n")
        sys.stderr.flush()
        os._exit(1)


if __name__ == "sitecustomize":
    try:
        _run_shadowed_sitecustomize()
    finally:
        _activate()

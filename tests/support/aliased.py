"""Running scripts as jobs under the alias.

Importing Transformers and TRL takes far longer than a tiny job. So one process activates the alias
and imports them, and each rank of each job is a fresh fork of it.
"""

import atexit
import faulthandler
import functools
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from paths import ROOT

TIMEOUT = 300


def job(script, *flags, ranks=2, variables=None):
    """Run a script on `ranks` ranks, or with no launcher if 0. Return `_findings` of each rank."""
    import torch

    # As torchrun's agent does, hold the store of the ranks on a port that the system chooses.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    launcher = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": store.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": "test",
        "GROUP_RANK": 0,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
    }
    environments = [launcher | {"RANK": r, "LOCAL_RANK": r} for r in range(ranks)] or [{}]
    environments = [environment | (variables or {}) for environment in environments]
    with tempfile.TemporaryDirectory() as folder:
        parent = _parent()
        request = [[str(script), *map(str, flags)], environments, folder]
        print(json.dumps(request), file=parent.stdin, flush=True)
        if (failed := json.loads(parent.stdout.readline())) is not None:
            raise JobFailed(f"rank {failed}:\n" + Path(folder, f"{failed}.log").read_text()[-8000:])
        paths = (Path(folder, f"{rank}.pt") for rank in range(len(environments)))
        return [torch.load(path, weights_only=False) for path in paths]


class JobFailed(Exception):
    pass


@functools.cache
def _parent():
    quiet = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = os.environ | quiet | {"PYTHONPATH": str(ROOT)}  # for the benchmarks' meters
    parent = subprocess.Popen([sys.executable, __file__], env=variables, **pipes)
    atexit.register(parent.communicate)
    return parent


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import zeroimpl

    zeroimpl.compat.activate()
    from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: F401, I001
    import transformers.models.gpt2.modeling_gpt2  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    import lightning  # noqa: F401
    import zeroimpl.compat.clients
    import zeroimpl.zero
    from zeroimpl.sharding.parameters.on_demand import intercept_placeholders

    # Each fork would spend a third of its time on these two, which a process does once.
    intercept_placeholders()
    get_checkpoint_conversion_mapping("gpt2")
    gc.freeze()  # or each collection in a fork would copy the whole heap
    for line in sys.stdin:
        argv, environments, folder = json.loads(line)
        ranks, failed = {}, None
        for rank, environment in enumerate(environments):
            if not (pid := os.fork()):
                _run(argv, environment, Path(folder, str(rank)))
            ranks[pid] = rank
        while ranks:
            pid, status = os.wait()
            rank = ranks.pop(pid, None)
            if status and failed is None:
                failed = rank
                for other in ranks:
                    os.kill(other, signal.SIGKILL)
        print(json.dumps(failed), file=replies, flush=True)


def _run(argv, environment, stem):
    import torch

    status = 1
    try:
        log = os.open(stem.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        faulthandler.dump_traceback_later(TIMEOUT, exit=True)
        os.environ.update({name: str(value) for name, value in environment.items()})
        os.chdir(stem.parent)
        sys.argv = argv
        torch.save(_findings(runpy.run_path(argv[0], run_name="__main__")), stem.with_suffix(".pt"))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush(), sys.stderr.flush()
        os._exit(status)


def _findings(names):
    """Collect a script's history and weights, and its engine's figures if it has used zeroimpl."""
    from zeroimpl import ZeroEngine

    trainer = names.get("trainer")
    model = trainer.model_wrapped if trainer else names["model"]
    found = {"history": trainer.state.log_history if trainer else names["history"], "engine": None}
    found["notes"] = names.get("notes")
    if isinstance(model, ZeroEngine):
        found["engine"] = {
            "stage": model.zero_optimization_stage(),
            "stats": model.stats(),
            "memory": model.memory(),
            "parameters": sum(param.numel() for param in model.parameters()),
            "dtypes": {param.dtype for param in model.parameters()},
        }
        found["weights"] = dict(model.named_full_parameters())
    else:
        model = getattr(model, "module", model)
        found["weights"] = {name: param.detach() for name, param in model.named_parameters()}
    return found


if __name__ == "__main__":
    _serve()

"""A trial's rank: `python -m zeroimpl.tools.tune.rank FOLDER SCRIPT ARG...` runs the script."""

import os
import runpy
import sys
import traceback
from functools import partial, wraps
from pathlib import Path
from typing import Any

from zeroimpl.compat.alias import after_import
from zeroimpl.tools.tune.changes import changed
from zeroimpl.tools.tune.guards import Guards, facts_of
from zeroimpl.tools.tune.notes import Notebook, Orders


def main(folder: str, script: str, *arguments: str) -> None:
    orders = Orders.read(Path(folder))
    notebook = Notebook(Path(folder), int(os.environ["RANK"]))
    notebook.write("started", pid=notebook.pid, ranks=int(os.environ["WORLD_SIZE"]))
    os.environ["WANDB_MODE"] = "disabled"
    _prepare(orders, notebook)
    sys.argv = [script, *arguments]
    try:
        _run(script, orders.is_module)
    except BaseException as error:
        if os.getpid() != notebook.pid:  # a child that the script has forked
            raise
        if not isinstance(error, SystemExit) or error.code:
            traceback.print_exc()
            notebook.stop("error", **facts_of(error))
    if os.getpid() == notebook.pid:
        notebook.stop("ended")


def _prepare(orders: Orders, notebook: Notebook) -> None:
    def watch_engines(_: Any) -> None:
        from zeroimpl.tools.tune.watch import Watch

        Watch(orders, notebook).install()

    Guards(notebook, orders.began).install(after_import)
    after_import.add("zeroimpl.engine.engine", watch_engines)
    after_import.add("zeroimpl.zero.init", partial(_reach_init, orders, notebook))
    after_import.add("accelerate.utils.deepspeed", partial(_reach_accelerate, orders, notebook))


def _run(script: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(os.path.abspath(script), run_name="__main__")


def _reach_init(orders: Orders, notebook: Notebook, module: Any) -> None:
    from zeroimpl.config import read_config

    connect = module.connect

    def connect_changed(source: Any, group: Any) -> Any:
        if source is not None:
            notebook.write("config", reader="init", config=(config := read_config(source)))
            source = changed(config, orders.changes)
        return connect(source, group)

    module.connect = connect_changed


def _reach_accelerate(orders: Orders, notebook: Notebook, module: Any) -> None:
    """Trainer and Accelerate act on the stage long before there is an engine.

    All their configs pass through this class, with the "auto"s still in them.
    """
    read = module.HfDeepSpeedConfig.__init__

    @wraps(read)
    def read_changed(self: Any, *args: Any, **kwargs: Any) -> None:
        read(self, *args, **kwargs)
        notebook.write("config", reader="client", config=self.config)
        self.config = changed(self.config, orders.changes)
        self.set_stage_and_offload()

    module.HfDeepSpeedConfig.__init__ = read_changed


if __name__ == "__main__":
    main(*sys.argv[1:])

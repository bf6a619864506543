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
from zeroimpl.tools.tune.guards import Guards
from zeroimpl.tools.tune.messages import Orders, RecordWriter, facts_of


def main(folder: str, script: str, *arguments: str) -> None:
    orders = Orders.read(Path(folder))
    writer = RecordWriter(Path(folder), int(os.environ["RANK"]))
    writer.write("started", pid=writer.pid, ranks=int(os.environ["WORLD_SIZE"]))
    os.environ["WANDB_MODE"] = "disabled"
    _prepare(orders, writer)
    sys.argv = [script, *arguments]
    try:
        _run(script, orders.is_module)
    except BaseException as error:
        if os.getpid() != writer.pid:  # a child that the script has forked
            raise
        if not isinstance(error, SystemExit) or error.code:
            traceback.print_exc()
            writer.stop("error", **facts_of(error))
    if os.getpid() == writer.pid:
        writer.stop("ended")


def _prepare(orders: Orders, writer: RecordWriter) -> None:
    def watch_engines(startup: Any) -> None:
        from zeroimpl.tools.tune.observer import TrialObserver

        startup.observer = TrialObserver(orders, writer)

    Guards(writer, orders.began).install(after_import)
    after_import.add("zeroimpl.engine.startup", watch_engines)
    after_import.add("zeroimpl.zero.init", partial(_patch_init, orders, writer))
    after_import.add("accelerate.utils.deepspeed", partial(_patch_accelerate, orders, writer))


def _run(script: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(os.path.abspath(script), run_name="__main__")


def _patch_init(orders: Orders, writer: RecordWriter, module: Any) -> None:
    from zeroimpl.config import read_config

    connect = module.connect

    def connect_changed(source: Any, group: Any) -> Any:
        if source is not None:
            writer.write("config", reader="init", config=(config := read_config(source)))
            source = changed(config, orders.changes)
        return connect(source, group)

    module.connect = connect_changed


def _patch_accelerate(orders: Orders, writer: RecordWriter, module: Any) -> None:
    """Trainer and Accelerate act on the stage long before there is an engine.

    All their configs pass through this class, with the "auto"s still in them.
    """
    read = module.HfDeepSpeedConfig.__init__

    @wraps(read)
    def read_changed(self: Any, *args: Any, **kwargs: Any) -> None:
        read(self, *args, **kwargs)
        writer.write("config", reader="client", config=self.config)
        self.config = changed(self.config, orders.changes)
        self.set_stage_and_offload()

    module.HfDeepSpeedConfig.__init__ = read_changed


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The `zeroimpl tune` command: run the trials that the search asks for, and write the winner."""

import os
import shutil
import signal
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from zeroimpl.config.offload import NVME_PATH_VARIABLE
from zeroimpl.device.available import available_host_bytes
from zeroimpl.launch import plan, program
from zeroimpl.launch.job import Job, LaunchError, exit_status
from zeroimpl.launch.signals import signals_of
from zeroimpl.tools.tune import summary
from zeroimpl.tools.tune.candidates import Capacity
from zeroimpl.tools.tune.changes import Changes, changed, describe
from zeroimpl.tools.tune.config_file import find_config_file, write_config
from zeroimpl.tools.tune.messages import Orders
from zeroimpl.tools.tune.search import Search
from zeroimpl.tools.tune.trial import LOG, Trial
from zeroimpl.tools.tune.verdict import Outcome, Result, TrialSettings, judge

_TIMEOUT = 900.0
_MIN_TIMEOUT = 60.0
_LINES_SHOWN = 15


class _Interrupted(Exception):
    pass


class Tuner:
    """Owns the `Search` and the logs' folder. `tune` runs the trials and writes the winner."""

    def __init__(self, options: Namespace) -> None:
        self._options, self._job = options, _job(options)
        self._settings = TrialSettings(options.warmup, options.steps, options.max_memory)
        self._file = find_config_file(self._job.arguments)
        self._suffix = self._file.path.suffix if self._file else ".json"
        self._output = Path(options.output or f"tuned{self._suffix}")
        _check_output(self._output, options.force)
        self._began, self._logs = time.time(), _new_folder(Path(options.logs))
        self._trials, self._longest_silence, self._signal = 0, 0.0, 0
        nvme_path = options.nvme_path or os.environ.get(NVME_PATH_VARIABLE, "").strip()
        self._search = Search(
            self._try,
            options.trials,
            self._capacity,
            os.path.abspath(nvme_path) if nvme_path else None,
            self._file.config if self._file else None,
        )

    def tune(self) -> int:
        source = self._file.path if self._file else "the config that the script builds"
        self._say(f"Tuning {source}. Each trial has a folder in {self._logs}.")
        import_module("torch.distributed.run")  # once, for the agents of all trials
        with self._listening(), suppress(_Interrupted):
            self._check_own(self._search.start())
            self._search.explore()
            self._search.confirm()
        self._report()
        return exit_status(-self._signal)

    def _try(self, changes: Changes) -> Result:
        self._check_interrupt()
        self._trials += 1
        (folder := self._logs.absolute() / f"{self._trials:02}").mkdir()
        self._say(f"{folder.name}  {describe(changes)}: ", end="")
        job = self._prepare(folder, changes)
        trial = Trial(job, folder, self._settings, self._timeout(), self._check_interrupt)
        try:
            result = replace(judge(*trial.run(), self._settings, changes), trial=folder.name)
        except _Interrupted:
            self._say("interrupted")
            raise
        if result.outcome is Outcome.TIMED:
            self._longest_silence = max(self._longest_silence, trial.longest_silence)
        self._say(summary.in_words(result).partition(". ")[0])
        return result

    def _prepare(self, folder: Path, changes: Changes) -> Job:
        """Return a trial's job. A script that takes a config file is given a changed copy."""
        job, arguments = self._job, self._job.arguments
        if self._file and changes:
            path = folder / f"config{self._suffix}"
            write_config(path, changed(self._file.config, changes))
            arguments, changes = self._file.replaced(arguments, path), {}
        steps = self._settings.warmup + self._settings.steps
        wants_profile, is_module = self._search.profile is None, self._options.module
        Orders(dict(changes), steps, wants_profile, is_module, self._began).write(folder)
        wrapper = ["-u", "-m", "zeroimpl.tools.tune.rank", str(folder)]
        return replace(job, interpreter=wrapper, arguments=arguments)

    def _timeout(self) -> float:
        """A candidate that is ten times as slow as one that works need not be waited for."""
        learnt = max(_MIN_TIMEOUT, 10 * self._longest_silence)
        return self._options.timeout or (learnt if self._longest_silence else _TIMEOUT)

    def _capacity(self, nvme_path: str | None) -> Capacity:
        path = Path(nvme_path or ".").expanduser().absolute()
        existing = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
        disk = shutil.disk_usage(existing).free
        return Capacity(self._settings.max_memory, available_host_bytes(), disk)

    def _check_own(self, result: Result) -> None:
        """Raise if the user's own config has failed for any reason but a lack of memory."""
        if result.outcome is Outcome.TIMED or result.is_too_large:
            return
        log = self._logs / result.trial / LOG
        if result.outcome is Outcome.UNSUITED:
            raise LaunchError(f"The script cannot be timed: {result.reason}. See {log}.")
        if result.outcome is Outcome.HUNG:
            raise LaunchError(
                f"The script made {result.reason}. If it needs longer, raise --timeout. See {log}."
            )
        last_lines = log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
        raise LaunchError(
            f"The script fails with its own config, so there is nothing to tune: {result.reason}\n"
            f"The end of {log}:\n" + "\n".join(f"  {line}" for line in last_lines)
        )

    def _report(self) -> None:
        search = self._search
        if search.candidates:
            _print(f"\n{summary.table_of(search)}\n")
        if (winner := search.winner()) is None:
            if self._signal:
                return self._say("No candidate has been timed, so nothing is written.")
            raise LaunchError(f"No candidate has worked. {self._remedy()} See {self._logs}.")
        assert search.config is not None
        _print("\n".join(summary.conclusion(search, winner)))
        write_config(self._output, changed(search.config, winner.changes))
        use = f"in place of {self._file.path}" if self._file else "as its config"
        _print(f"Wrote {self._output}. Give it to the script {use}.")

    def _remedy(self) -> str:
        if self._search.ran_out_of_trials:
            return "Raise --trials."
        if self._search.profile is None:
            return "Memory ran out before the engine was built; build the model in zero.Init."
        disk = "" if self._search.nvme_path else ", or allow offload to a disk with --nvme-path"
        return (
            f"Lower the micro-batch size, checkpoint the activations, or use more ranks{disk}. For "
            "long sequences, set zeroimpl.tiling or sequence_parallel_size."
        )

    def _say(self, text: str, end: str = "\n") -> None:
        if self._job.log_level in ("debug", "info"):
            _print(text, end=end, file=sys.stderr)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """A signal is only noted, so that a second one cannot cut a trial's clean-up short."""

        def note(number: int, _: object) -> None:
            self._signal = number

        stops = signals_of(self._job)[0] | {signal.SIGINT, signal.SIGTERM}
        handlers = {number: signal.signal(number, note) for number in stops}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _check_interrupt(self) -> None:
        if self._signal:
            raise _Interrupted


def _print(text: str, **how: Any) -> None:
    with suppress(OSError):  # Ctrl-C also ends a `| tee`, and the config must still be written.
        print(text, **how, flush=True)


def _job(options: Namespace) -> Job:
    if not [word for word in options.words if word != "--"]:
        raise LaunchError("Name the script to tune, as in `zeroimpl tune --num_gpus 2 train.py`.")
    if options.no_python:
        raise LaunchError("--no_python hides the script, which tuning must run itself. Name it.")
    if options.max_restarts not in (None, "0"):
        raise LaunchError("A trial that fails is not restarted. Leave --max_restarts out.")
    planned = plan.plan(options)
    if not isinstance(planned, plan.Here) or planned.job.torchrun["nnodes"] != "1":
        raise LaunchError(
            "Tuning runs on one host. Start it once, with --nnodes 1 and no other host in a "
            "hostfile. `zeroimpl estimate` predicts a larger cluster."
        )
    program.command_head(planned.job)
    return planned.job


def _check_output(path: Path, force: bool) -> None:
    """Raise now if the result could not be written after the trials."""
    if path.is_dir():
        raise LaunchError(f"{path} is a directory. Give --output the name of a file.")
    if os.path.lexists(path) and not force:
        raise LaunchError(f"{path} exists. Choose another --output, or add --force.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise LaunchError(
            f"Cannot write {path}: {error.strerror}. Choose another --output."
        ) from None


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    made = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent)
    return parent / Path(made).name

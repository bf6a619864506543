"""Write the scalars of each step to `tensorboard`, `csv_monitor` and `wandb`."""

import csv
import logging
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from zeroimpl.config import Config, ConfigError
from zeroimpl.config.monitoring import FileMonitor, Wandb

logger = logging.getLogger("zeroimpl")

PREFIX = "Train/Samples/"
"""The start of every tag. It is DeepSpeed's, so that existing dashboards keep working."""


class Writer(Protocol):
    def write(self, scalars: Mapping[str, float], samples: int) -> None: ...

    def close(self) -> None: ...


class CsvWriter:
    """Writes one file for each tag. A resumed run appends to them."""

    def __init__(self, settings: FileMonitor) -> None:
        self._folder = _job_folder(settings)

    def write(self, scalars: Mapping[str, float], samples: int) -> None:
        for tag, value in scalars.items():
            with (self._folder / f"{tag.replace('/', '_')}.csv").open("a", newline="") as file:
                header = [] if file.tell() else [("step", tag.removeprefix(PREFIX))]
                csv.writer(file).writerows([*header, (samples, value)])

    def close(self) -> None:
        pass


class TensorBoardWriter:
    def __init__(self, settings: FileMonitor) -> None:
        library = import_module("torch.utils.tensorboard")
        self._events = library.SummaryWriter(str(_job_folder(settings)))

    def write(self, scalars: Mapping[str, float], samples: int) -> None:
        for tag, value in scalars.items():
            self._events.add_scalar(tag, value, samples)
        self._events.flush()

    def close(self) -> None:
        self._events.close()


class WandbWriter:
    """Logs the samples as an axis of their own, since W&B drops values at an earlier `step`."""

    AXIS = f"{PREFIX}samples"

    def __init__(self, settings: Wandb) -> None:
        wandb: Any = import_module("wandb")
        self._run = wandb.run or wandb.init(
            project=settings.project, group=settings.group, entity=settings.team
        )
        self._run.define_metric(self.AXIS, hidden=True)
        self._run.define_metric(f"{PREFIX}*", step_metric=self.AXIS)

    def write(self, scalars: Mapping[str, float], samples: int) -> None:
        self._run.log({**scalars, self.AXIS: samples})

    def close(self) -> None:
        """Leave the run open: the script may still log to it, and W&B ends it at exit."""


_KINDS: dict[str, Any] = {
    "csv_monitor": CsvWriter,
    "tensorboard": TensorBoardWriter,
    "wandb": WandbWriter,
}


class Writers:
    """All the writers that a config enables.

    One that cannot start raises a `ConfigError`. One that fails later is dropped with a warning.
    """

    def __init__(self, config: Config) -> None:
        self._open: dict[str, Writer] = {}
        for key, kind in _KINDS.items():
            if (settings := getattr(config, key)).enabled:
                try:
                    self._open[key] = kind(settings)
                except (ImportError, OSError) as error:
                    self.close()
                    raise ConfigError(f"{key}: {error}; {_remedy(key, error)}") from error

    def __bool__(self) -> bool:
        return bool(self._open)

    def write(self, scalars: Mapping[str, float], samples: int) -> None:
        tagged = {PREFIX + name: value for name, value in scalars.items()}
        for key, writer in list(self._open.items()):
            try:
                writer.write(tagged, samples)
            except Exception as error:  # a full disk on one rank must not end the job
                logger.warning("%s has failed, and training goes on without it: %r", key, error)
                del self._open[key]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def _job_folder(settings: FileMonitor) -> Path:
    return writable_folder(Path(settings.output_path, settings.job_name).absolute())


def writable_folder(folder: Path) -> Path:
    """Create a directory, and raise now, not after the first step, if it is not writable."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder


def _remedy(key: str, error: Exception) -> str:
    first = f"run `pip install {key}`" if isinstance(error, ImportError) else "use another path"
    return f'{first}, or set "enabled" to false'

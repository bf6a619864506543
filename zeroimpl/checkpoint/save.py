"""Saving: agree, take a snapshot, and put it on the disk now or from a thread."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch

import zeroimpl
from zeroimpl.checkpoint.contents import CheckpointError, Progress
from zeroimpl.checkpoint.format import manifest, publishing, tags
from zeroimpl.checkpoint.format.manifest import Manifest
from zeroimpl.checkpoint.format.publishing import Destination, Publication, writing
from zeroimpl.checkpoint.format.rank_file import BUFFER, WRITERS, Buffer, RankFile
from zeroimpl.checkpoint.job import EngineState, refuse_half_an_update
from zeroimpl.checkpoint.paths import sync_directory
from zeroimpl.checkpoint.snapshot import (
    CARRIED,
    GRADIENT,
    STATE,
    VALUES,
    Collector,
    Greeting,
    Snapshot,
)
from zeroimpl.checkpoint.together import everywhere, require_same
from zeroimpl.device.available import available_host_bytes
from zeroimpl.device.host import Host
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.storage.stores import OffloadError

logger = logging.getLogger("zeroimpl")

_SAVING = "Saving the checkpoint"


@dataclass
class SaveRequest:
    """The arguments of `save_checkpoint`, and what only the engine knows."""

    directory: str | os.PathLike[str]
    tag: Any
    client_state: Any
    save_latest: bool
    without_frozen: bool
    in_background: bool
    progress: Progress
    loaders: list[dict[str, Any]]


class _Written(NamedTuple):
    """What a rank says about its file."""

    file: dict[str, Any]
    runs: list[tuple[str, str, str, int, int, int]]
    """The tensor, the series, its dtype, the first element, the offset and the bytes."""


class Saver:
    """One engine's saves, one at a time."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: CheckpointError | None = None
        self._raised = threading.Event()
        """Set once the script has been told of the failure."""
        self._side_link: ControlGroup | None = None
        self._buffers: list[Buffer] = []
        """Those of the last snapshot. New memory would take longer to fault in than to fill."""

    @torch.no_grad()
    def save(self, job: EngineState, request: SaveRequest) -> None:
        self.wait()
        control = job.runtime.passes.control
        collector, destination, greetings = _agree(job, request)
        if request.in_background and self._side_link is None:
            self._side_link = control.for_another_thread()
        save = _Save(job, request, destination, greetings[0].save_id)
        buffers = self._buffers if request.in_background else self._buffers[: WRITERS + 2]
        save.copy(lambda: collector.snapshot(greetings, request.loaders), buffers)
        if job.runtime.resources.stores.disks:
            with suppress(OffloadError):  # `finish` raises. Left to a vote, it could hit any engine
                job.runtime.passes.exchange(None)
        if request.in_background:
            self._thread = publishing.start(lambda: self._finish(save), destination.root)
        else:
            save.finish(control)

    def wait(self) -> None:
        """Finish a save that runs in the background, and raise if it has failed."""
        if self._thread is not None:
            self._thread.join()
        failure, self._thread, self._failure = self._failure, None, None
        if failure is not None:
            self._raised.set()
            raise failure

    def _finish(self, save: "_Save") -> None:
        assert self._side_link is not None
        try:
            self._side_link.exchange(None)  # or its writers slow down the ranks that still copy
            save.finish(self._side_link)
        except Exception as error:
            self._failure = CheckpointError(f"The save to {save.directory} did not finish. {error}")
            self._failure.__cause__ = error
            logger.error("%s", self._failure)
            self._raised = threading.Event()
            publishing.fail_at_exit(unless=self._raised)


def _agree(job: EngineState, request: SaveRequest) -> tuple[Collector, Destination, list[Greeting]]:
    runtime, made = job.runtime, []

    def greet() -> tuple[Any, Greeting]:
        root, tag = tags.as_directory(request.directory), tags.checked_tag(request.tag)
        publishing.wait_for_saves(root)
        runtime.resources.stores.check()
        refuse_half_an_update(job.stepper)
        collector = Collector(job, request.client_state, request.without_frozen)
        made.append((collector, Destination(root, tag, request.save_latest, job.config.checkpoint)))
        options = request.save_latest, request.without_frozen, request.in_background
        return (tag, tuple(map(bool, options))), collector.greeting()

    job.reconcile()
    if runtime.access.accumulating:
        runtime.flush()
        runtime.access.untrained.agree()
        if job.stepper is not None and runtime.access.untrained.existing:
            job.stepper.take_in_newcomers()
        runtime.access.write_back()
    runtime.passes.barrier("save_checkpoint")
    asked, greetings = zip(*everywhere(runtime.passes.exchange, _SAVING, greet), strict=True)
    require_same("the tag", [tag for tag, _ in asked], "Pass the same tag on every rank.")
    require_same("the options of the save", [rest for _, rest in asked], "Pass the same on all.")
    return (*made[0], list(greetings))


class _Save:
    """One save on one rank."""

    def __init__(
        self, job: EngineState, request: SaveRequest, destination: Destination, save_id: str
    ) -> None:
        self._resources, self._request, self._to = job.runtime.resources, request, destination
        self._stage, self._rank = (
            job.config.zero_optimization.stage,
            job.runtime.passes.control.rank,
        )
        self._ranks, self._saved_at = job.runtime.passes.control.size, time.time_ns()
        self.directory = destination.directory
        self._path = self.directory / f"{save_id}-rank{self._rank:05}.safetensors"
        self._file: RankFile | None = None
        self._failure: Exception | None = None

    def copy(self, take: Callable[[], Snapshot], buffers: list[Buffer]) -> None:
        """Read all of the state. A failure waits for `finish`, where all ranks hear of it."""
        try:
            self._snapshot = snapshot = take()
            self._file = file = RankFile(self._path, snapshot.records)
            self._sizes = {key: record.nbytes for key, record in snapshot.records.items()}
            self._add_buffers(buffers, file)
            with writing(self._path, file.size):
                self._to.create()
                file.start(buffers, hold=self._request.in_background)
            self._resources.stores.check()  # a swap file that has failed reads as zeros
            snapshot.records = {}
        except Exception as error:
            self._failure = error
        except BaseException:
            self._remove_file()
            raise

    def finish(self, control: ControlGroup) -> None:
        publication = Publication(self._to, self._rank)
        try:
            written = everywhere(control.exchange, _SAVING, self._write)
            made: list[Manifest] = []

            def stage() -> None:
                made.append(self._manifest(written))
                publication.stage(made[0])

            everywhere(control.exchange, _SAVING, stage)
            everywhere(control.exchange, _SAVING, lambda: publication.confirm(self._path))
        except CheckpointError:  # every rank knows that nothing will be renamed
            publication.abandon()
            self._remove_file()
            raise
        try:
            everywhere(control.exchange, "Publishing the checkpoint", publication.commit)
        finally:
            publication.abandon()
        publication.tidy(made[0])
        control.exchange(None)

    def _add_buffers(self, buffers: list[Buffer], file: RankFile) -> None:
        """A snapshot takes at most half of the free memory, and none for what lies on disk."""
        count = min(WRITERS + 2, file.buffers_needed)
        if self._request.in_background and len(buffers) < file.buffers_needed:
            on_disk = sum(r.nbytes for r in self._snapshot.records.values() if not r.in_memory)
            neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", self._ranks))
            room = len(buffers) + available_host_bytes() // (2 * neighbours * BUFFER)
            count = max(count, min(file.buffers_needed - on_disk // BUFFER, room))
        host = Host(self._resources.device, pinned=self._request.in_background)
        buffers.extend(Buffer(host) for _ in range(count - len(buffers)))

    def _write(self) -> _Written:
        if self._failure is not None:
            raise self._failure
        file, sizes = self._file, self._sizes
        assert file is not None
        with writing(self._path, file.size):
            checksum = file.finish()
            file.close()
            sync_directory(self.directory)
        listed: dict[str, Any] = {
            "name": self._path.name,
            "checked_bytes": file.checked_bytes,
            "checksum": checksum,
            "objects": {name: (file.offsets[name], sizes[name]) for name in self._snapshot.objects},
        }
        if layout := self._snapshot.carried_layout:
            listed["carried"] = manifest.CarriedModel(
                layout=layout, offset=file.offsets[CARRIED], nbytes=sizes[CARRIED]
            )
        runs = [
            (*part[:4], file.offsets[part.key], sizes[part.key]) for part in self._snapshot.parts
        ]
        return _Written(listed, runs)

    def _manifest(self, written: list[_Written]) -> Manifest:
        found: dict[str, dict[str, Any]] = defaultdict(dict)
        runs = ((run, rank) for rank, one in enumerate(written) for run in one.runs)
        for (name, series, dtype, _, offset, nbytes), rank in sorted(runs, key=lambda r: r[0][3]):
            listed = found[name].setdefault(series, {"dtype": dtype, "runs": []})
            listed["runs"] += [(rank, offset, nbytes)] if nbytes else []
        tensors = {
            name: {
                **fields,
                "values": found[name].pop(VALUES),
                "gradient": found[name].pop(GRADIENT, None),
                "state": {key.removeprefix(STATE): series for key, series in found[name].items()},
            }
            for name, fields in self._snapshot.tensors.items()
        }
        return Manifest(
            saved_at=self._saved_at,
            saved_by=f"zeroimpl {zeroimpl.__version__}, torch {torch.__version__}",
            stage=self._stage,
            progress=manifest.ProgressModel(**asdict(self._request.progress)),
            files=[manifest.File(**one.file) for one in written],
            tensors={name: manifest.Tensor(**fields) for name, fields in tensors.items()},
        )

    def _remove_file(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        with suppress(OSError):
            os.unlink(self._path)
        with suppress(OSError):
            os.rmdir(self.directory)  # the last rank finds it empty

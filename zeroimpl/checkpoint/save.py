"""Saving a checkpoint, at once or in the background.

    1. prepare   the ranks check the request, and exchange summaries        `_prepare`
    2. copy      each rank copies its state into the buffers of its file    `snapshot.py`
    3. write     the rest of the file is written and synced                 `format/rank_file.py`
    4. publish   the manifest and `latest` are renamed into place           `format/publishing.py`

A plain save has a few buffers, so most of the file is written during phase 2. A background save
takes the same path with enough buffers for the whole file. It returns to the script after phase 2,
and a thread does the rest, voting in a control group of its own.
"""

import ctypes
import logging
import multiprocessing
import os
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

import zeroimpl
from zeroimpl.checkpoint.contents import CheckpointError, Progress
from zeroimpl.checkpoint.engine_state import EngineState
from zeroimpl.checkpoint.format import manifest, tags
from zeroimpl.checkpoint.format.manifest import Manifest
from zeroimpl.checkpoint.format.publishing import Destination, Publication, writing
from zeroimpl.checkpoint.format.rank_file import BUFFER, WRITERS, Buffer, RankFile
from zeroimpl.checkpoint.interrupted_update import refuse_half_an_update
from zeroimpl.checkpoint.paths import sync_directory
from zeroimpl.checkpoint.snapshot import (
    CARRIED,
    GRADIENT,
    STATE,
    VALUES,
    RankSummary,
    StateCollector,
)
from zeroimpl.device.available import available_host_bytes
from zeroimpl.device.host import Host
from zeroimpl.distributed.control_group import ControlGroup
from zeroimpl.schedule.agreement import fail_together, require_same
from zeroimpl.sharding.edit_check import Copies, check_all_edits, check_edits, differing_replicas
from zeroimpl.storage.stores import OffloadError

logger = logging.getLogger("zeroimpl")

_SAVING = "Saving the checkpoint"
_background_saves: WeakKeyDictionary[threading.Thread, Path] = WeakKeyDictionary()
"""The thread of each background save in this process, by any engine, with its `save_dir`."""


class SaveRequest(NamedTuple):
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
    """What a rank tells the others about its file, for the manifest."""

    file: dict[str, Any]
    runs: list[tuple[str, str, str, int, int, int]]
    """For each run: its tensor, series, dtype, first element, offset and number of bytes."""


class Saver:
    """Runs one engine's saves, one at a time. It owns their buffers and the background thread.

    idle -> writing in the background -> idle
                                      -> failed, until `wait` raises the error -> idle
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: CheckpointError | None = None
        self._raised = threading.Event()
        """Set once `wait` has raised the failure to the script."""
        self._thread_control: ControlGroup | None = None
        self._buffers: list[Buffer] = []
        """Kept from save to save, since faulting in new memory takes longer than filling it."""

    @torch.no_grad()
    def save(self, engine: EngineState, request: SaveRequest) -> None:
        """Save, after any earlier save has ended. Call it on every rank."""
        self.wait()
        control = engine.runtime.passes.control
        collector, destination, summaries = _prepare(engine, request)
        if request.in_background and self._thread_control is None:
            self._thread_control = control.for_another_thread()
        save = _Save(engine, request, destination, summaries[0].save_id)
        buffers = self._buffers if request.in_background else self._buffers[: WRITERS + 2]
        save.copy(collector, summaries, buffers)
        if engine.runtime.resources.stores.disks:
            # If a swap file has failed, `finish` reports it. Take the failure out of the votes
            # now, or the next vote would raise it in whichever engine happens to be running.
            with suppress(OffloadError):
                engine.runtime.passes.exchange(None)
        if request.in_background:
            # It is not a daemon, so the interpreter waits for it before it exits.
            thread = threading.Thread(None, self._finish, "zeroimpl save", [save], daemon=False)
            thread.start()
            self._thread, _background_saves[thread] = thread, destination.root.resolve()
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
        """The background thread. Its failure is logged at once, and raised later by `wait`."""
        assert self._thread_control is not None
        try:
            # Writing now would slow down the ranks that are still copying, so wait for them.
            self._thread_control.exchange(None)
            save.finish(self._thread_control)
        except Exception as error:
            self._failure = CheckpointError(f"The save to {save.directory} did not finish. {error}")
            self._failure.__cause__ = error
            logger.error("%s", self._failure)
            self._raised = threading.Event()
            _fail_at_exit(unless=self._raised)


def _prepare(
    engine: EngineState, request: SaveRequest
) -> tuple[StateCollector, Destination, list[RankSummary]]:
    """Bring the shards up to date, check the request, and exchange the ranks' summaries."""
    runtime = engine.runtime
    engine.reconcile()
    if runtime.access.accumulating:  # between two updates, the gradients so far are saved too
        runtime.access.reassign_edited()
        runtime.flush()
        runtime.access.untrained.agree()
        if engine.stepper is not None and runtime.access.untrained.existing:
            engine.stepper.groups.shard_newly_trainable()
        runtime.access.write_back()
    check_all_edits(runtime, "save_checkpoint")
    with fail_together(runtime.passes.exchange, _SAVING, CheckpointError) as shared:
        root, tag = tags.as_directory(request.directory), tags.checked_tag(request.tag)
        wait_for_saves(root)
        refuse_half_an_update(engine.stepper)
        runtime.resources.stores.check()
        collector = StateCollector(engine, request.client_state, request.without_frozen)
        options = request.save_latest, request.without_frozen, request.in_background
        shared.mine = tag, tuple(map(bool, options)), collector.frozen_changes()
    all_tags, all_options, changes = zip(*shared.by_rank, strict=True)
    require_same("the tag", all_tags, CheckpointError)
    require_same("the options of the save", all_options, CheckpointError)
    apart = differing_replicas(runtime)
    with fail_together(runtime.passes.exchange, _SAVING, CheckpointError) as shared:
        copies = Copies(runtime, runtime.units.values())
        shared.mine = copies.mismatch(float(copies.digest)), collector.summary(changes, apart)
    mismatches, summaries = zip(*shared.by_rank, strict=True)
    if sum(mismatches):
        check_edits(runtime, copies.as_edited())
    if apart and runtime.passes.control.rank == 0:
        logger.warning(
            "The replicas have different weights in %s, so the checkpoint has the first replica's "
            "model, and takes longer to write. That is harmless if their hardware rounds "
            "differently. Otherwise some ranks have edited a weight and others have not.",
            apart[0].plan.name,
        )
    destination = Destination(root, tag, request.save_latest, engine.config.checkpoint)
    return collector, destination, list(summaries)


class _Save:
    """One save on one rank: `copy` on the script's thread, and then `finish` on any thread."""

    def __init__(
        self, engine: EngineState, request: SaveRequest, destination: Destination, save_id: str
    ) -> None:
        self._resources, self._request, self._to = engine.runtime.resources, request, destination
        self._rank, self._ranks = (
            engine.runtime.passes.control.rank,
            engine.runtime.passes.control.size,
        )
        self._stage, self._saved_at = engine.config.zero_optimization.stage, time.time_ns()
        self.directory = destination.directory
        self._path = self.directory / f"{save_id}-rank{self._rank:05}.safetensors"
        self._file: RankFile | None = None
        self._failure: Exception | None = None

    def copy(
        self, collector: StateCollector, summaries: list[RankSummary], buffers: list[Buffer]
    ) -> None:
        """Copy all of the state. A failure is kept for `finish`, which raises it on all ranks."""
        try:
            self._snapshot = snapshot = collector.snapshot(summaries, self._request.loaders)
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
        """Complete this rank's file, and publish the checkpoint together with the other ranks."""
        publication = Publication(self._to, self._rank)
        try:
            with fail_together(control.exchange, _SAVING, CheckpointError) as written:
                written.mine = self._write()
            with fail_together(control.exchange, _SAVING, CheckpointError):
                publication.stage(listed := self._manifest(written.by_rank))
            with fail_together(control.exchange, _SAVING, CheckpointError):
                publication.confirm(self._path)
        except CheckpointError:  # every rank knows that nothing will be renamed
            publication.discard_temporaries()
            self._remove_file()
            raise
        try:
            with fail_together(control.exchange, "Publishing the checkpoint", CheckpointError):
                publication.commit()
        finally:
            publication.discard_temporaries()
        publication.delete_old(listed)
        control.exchange(None)

    def _add_buffers(self, buffers: list[Buffer], file: RankFile) -> None:
        """Allocate the buffers that this save lacks.

        A background save wants enough for the whole file. But a host's ranks together take at most
        half of its free memory, and none for state that is offloaded to disk.
        """
        count = min(WRITERS + 2, file.buffers_needed)
        if self._request.in_background and len(buffers) < file.buffers_needed:
            on_disk = sum(r.nbytes for r in self._snapshot.records.values() if not r.in_memory)
            neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", self._ranks))
            affordable = len(buffers) + available_host_bytes() // (2 * neighbours * BUFFER)
            count = max(count, min(file.buffers_needed - on_disk // BUFFER, affordable))
        host = Host(self._resources.device, pinned=self._request.in_background)
        buffers.extend(Buffer(host) for _ in range(count - len(buffers)))

    def _write(self) -> _Written:
        if self._failure is not None:
            raise self._failure
        file, sizes, snapshot = self._file, self._sizes, self._snapshot
        assert file is not None
        with writing(self._path, file.size):
            checksum = file.finish()
            file.close()
            sync_directory(self.directory)
        listed: dict[str, Any] = {
            "name": self._path.name,
            "checked_bytes": file.checked_bytes,
            "checksum": checksum,
            "objects": {name: (file.offsets[name], sizes[name]) for name in snapshot.objects},
        }
        if layout := snapshot.carried_layout:
            listed["carried"] = manifest.CarriedModel(
                layout=layout, offset=file.offsets[CARRIED], nbytes=sizes[CARRIED]
            )
        runs = [(*part[:4], file.offsets[part.key], sizes[part.key]) for part in snapshot.parts]
        return _Written(listed, runs)

    def _manifest(self, written: list[_Written]) -> Manifest:
        """Join the ranks' runs into each tensor's series, in the order of their elements."""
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


def wait_for_saves(directory: Path) -> None:
    """Wait for this process's background saves into a directory, before it is read or written."""
    for thread, root in list(_background_saves.items()):
        if directory.resolve().is_relative_to(root):
            thread.join()


def _fail_at_exit(unless: threading.Event) -> None:
    """Give the process an exit status of 1, unless the event is set before the script ends.

    A job scheduler that saw a status of 0 would assume that the job's last checkpoint exists.
    """

    def watch() -> None:
        while threading.main_thread().is_alive() and not unless.wait(0.1):
            pass
        if unless.is_set():
            return
        logger.error("The last save has failed, so this process exits with status 1.")
        if multiprocessing.parent_process() is not None:  # such a process runs no exit handlers
            sys.stdout.flush()
            os._exit(1)
        # Python's exit handlers cannot change the status, so register one with C's library. It
        # runs after all of Python's.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    try:
        threading.Thread(target=watch, name="zeroimpl failed save", daemon=False).start()
    except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread once the script has ended
        watch()

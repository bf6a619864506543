"""GPUDirect Storage on the simulated GPU: the same bits, without the host in between."""

import gc
import os
import random
import warnings
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from forking import in_child
from models import LanguageModel, language_loss, square_loss, stack
from offloading import assert_same, layers, swap_files, take_step
from oracle import Twins, adamw, config
from overlapping import EVENTS, Script, overlapped
from ranks import on_ranks
from simulated import simulated
from stores import offloaded

from zeroimpl import OffloadError, ZeroEngine, forecast, zero
from zeroimpl.aio import gds
from zeroimpl.config import ConfigWarning, load_config
from zeroimpl.extend import Extensions
from zeroimpl.storage import gds as gds_store
from zeroimpl.storage.locations import Location
from zeroimpl.storage.shard import Content

GDS = {"aio": {"use_gds": True}}
SHARD = 128 * 128 * 4  # the bytes of one of `layers` on a single rank
SOME_EVENTS = ["clipped", "diverges", "runs_another_backward", "edits_a_weight_after"]


def direct(stage=3, store="nvme", path=None, precision="fp32", **options):
    return offloaded(config(stage, precision, **GDS, **options), store, path)


@pytest.mark.parametrize(
    ("ranks", "stage", "precision", "store", "accumulation", "events"),
    [
        (2, 3, "fp32", "nvme", 2, SOME_EVENTS),
        (1, 2, "bf16", "nvme", 2, SOME_EVENTS),
        pytest.param(2, 3, "bf16", "nvme", 1, EVENTS, marks=pytest.mark.slow),
        pytest.param(2, 2, "fp16", "nvme", 1, EVENTS, marks=pytest.mark.slow),
        pytest.param(1, 3, "bf16", "weights on nvme", 2, EVENTS, marks=pytest.mark.slow),
    ],
)
@on_ranks()
def test_the_same_bits(tmp_path, ranks, stage, precision, store, accumulation, events):
    warnings.simplefilter("ignore")
    top, seen = {"gradient_clipping": 20.0, "gradient_accumulation_steps": accumulation}, []
    for number, aio in enumerate(({}, GDS)):
        with simulated() as simulator:
            settings = overlapped(stage, precision, store, **top, **aio)
            script = Script(settings, adamw, tmp_path / str(number))
            for turn, event in enumerate(["plain", "plain", *events]):
                script.is_patient = turn % 2
                getattr(script, event)()
            early = script.engine.stats().early_updates
            script.finish()
            assert bool(simulator.cufile.moved["write"]) == bool(aio)
        seen.append(script.seen)
    torch.testing.assert_close(*seen, rtol=0, atol=0, equal_nan=True)
    assert early or store != "nvme"


@on_ranks(4)
def test_secondary_shards_and_an_update_on_the_device():
    own, secondary = {"ranks_per_node": 2}, {"zero_hpz_partition_size": 2}
    with simulated() as simulator:
        settings = direct(store="weights on nvme", zero=secondary, own=own)
        twins = Twins(stack(2), settings, adamw).train(square_loss, steps=1)
        assert any(unit.secondary for unit in twins.engine._parts.runtime.units.values())
        stores = twins.engine._parts.runtime.resources.stores
        before = stores.copy_engine.copied_bytes, simulator.cufile.moved["write"]
        twins.train(square_loss, steps=2, check_gradients=False, check_weights=False)
        assert stores.copy_engine.copied_bytes == before[0]
        assert simulator.cufile.moved["write"] > before[1]
        twins.check_weights()


@on_ranks(1)
def test_the_passes_bypass_the_host_in_bounded_memory():
    def passes(settings):
        engine = ZeroEngine(layers(8), settings, optimizer=adamw)
        for step in range(4):
            take_step(engine, step)
        stores = engine._parts.runtime.resources.stores
        engine.full_state_dict()  # which waits for the update
        copied, before = stores.copy_engine.copied_bytes, engine.stats()
        with mock.patch.object(stores.staging, "take", wraps=stores.staging.take) as staging:
            for _ in range(2):
                engine.backward(engine(torch.ones(128, requires_grad=True)).sum())
        after = engine.stats()
        disk = after.disk_read_bytes - before.disk_read_bytes
        disk += after.disk_written_bytes - before.disk_written_bytes
        return engine, disk, stores.copy_engine.copied_bytes - copied, staging.call_count

    own = {"overlap": {"spare_bytes": 0}}
    settings = direct(own=own, gradient_accumulation_steps=2)
    with simulated() as simulator:
        staged, disk, copied, buffers = passes(settings | {"aio": {}})
        assert copied == disk > 6 * 8 * SHARD and buffers
        engine, *counts = passes(settings)
        assert counts == [disk, 0, 0]
        registered = sum(simulator.cufile.buffers.values())
        assert 0 < registered <= gds_store.MAX_BUFFERS * SHARD
        memory = engine.memory()
        assert memory.peak_buffers <= staged.memory().peak_buffers + 3 * SHARD
        engine.empty_partition_cache()
        assert not simulator.cufile.buffers
        assert engine.memory().buffers == gds.SCRATCH_BYTES <= memory.buffers - registered


@on_ranks(1)
def test_a_gather_reads_the_next_shard_ahead():
    with simulated():
        engine = ZeroEngine(layers(8), direct(zero={"prefetch_bucket_size": 0}))
        with torch.no_grad():
            for _ in range(2):
                engine(torch.ones(128))
            before, lead = engine.stats(), []

            def note(*_):
                now = engine.stats()
                read = (now.disk_read_bytes - before.disk_read_bytes) // SHARD
                lead.append(read - (now.gathers.total() - before.gathers.total()))

            for layer in engine.module:
                layer.register_forward_hook(note)
            engine(torch.ones(128))
        assert lead[0] == max(lead) == 1 and lead[-1] == 0


@pytest.mark.parametrize("registers", [True, False])
@on_ranks(1)
def test_windows_on_both_sides_share_blocks(tmp_path, registers):
    """Odd spans, which take several chunks, are read and written from either side in any order."""
    dice, numel, full = random.Random(0), 9001, RuntimeError("cuFileBufRegister failed")
    with simulated() as simulator, ExitStack() as stack:
        stack.enter_context(mock.patch.object(gds, "CHUNK", 8192))
        warn = stack.enter_context(mock.patch.object(gds, "warn_once"))
        if not registers:
            simulator.cufile.needs_registration = False
            stack.enter_context(mock.patch.object(gds.gds, "gds_register_buffer", side_effect=full))
        engine = ZeroEngine(layers(1), direct(path=tmp_path))
        stores, device = engine._parts.runtime.resources.stores, simulator.device
        disk = stores[Location("disk", directory=str(tmp_path))]
        shard, expected = disk.allocate(Content.WEIGHTS, numel, torch.float32), torch.zeros(numel)
        for turn in range(120):
            span, on_host = slice(*sorted(dice.sample(range(numel + 1), 2))), dice.random() < 0.4
            if dice.random() < 0.4:
                shard.prefetch()
            if (action := dice.choice("wwrgc")) == "w":
                window = shard.open(span, on_host, read=False)
                window.wait().fill_(turn)
                window.close(changed=True)
                expected[span] = turn
            elif action == "r":
                with shard.viewing(span, on_host) as tensor:
                    assert torch.equal(tensor, expected[span])
            else:
                shard.write(device.zeros(len(expected[span]), torch.float32), span)
                expected[span] = 0
                with shard.copying_to(out := device.empty(numel, torch.float32)):
                    copied = device.mark()
                if action == "c":
                    stores.free_buffers()
                else:
                    with shard.editing(slice(0, numel), read=False, on_host=False) as tensor:
                        tensor.copy_(expected)
                device.join(copied)
                assert torch.equal(out, expected)
        assert warn.called != registers


def failing(verb, how):
    def limit(this_verb, nbytes):
        if this_verb != verb or nbytes == 4096:
            return nbytes
        if how == "short":
            return nbytes - 4096
        raise RuntimeError(f"cuFile{verb.title()} failed: {how}")

    return limit


@pytest.mark.parametrize("verb", ["read", "write"])
@pytest.mark.parametrize("how", ["short", "Input/output error"])
@on_ranks(2)
def test_a_failed_transfer_raises_on_all_ranks(verb, how):
    with simulated() as simulator:
        engine = ZeroEngine(layers(3), direct(own={"overlap": {"update": False}}), optimizer=adamw)
        take_step(engine)
        if dist.get_rank() == 1:
            simulator.cufile.limit = failing(verb, how)
        with pytest.raises(OffloadError, match=f"rank 1.*Could not {verb}.*GPUDirect.*{how}"):
            take_step(engine)
        with pytest.raises(OffloadError, match="rank 1"):
            take_step(engine)


def lacking(what, simulator):
    """Take something that GPUDirect Storage needs away."""
    if what == "nvidia-fs":
        return mock.patch.object(gds, "DRIVER", "/proc/self/none")
    if what == "O_DIRECT":
        return mock.patch("zeroimpl.aio.swap_file.bypass_page_cache", return_value=False)
    if what in ("trial has failed", "came back changed"):
        broken = "read" if what == "trial has failed" else "write"
        return mock.patch.object(simulator.cufile, "limit", lambda verb, n: n * (verb != broken))
    errors = {
        "without cuFile": "torch._C._gds_register_handle is not supported on this platform",
        "cuFile refuses": "cuFileHandleRegister failed: GPUDirect Storage not supported",
    }

    def refuse(fd):
        assert os.environ[gds.COMPATIBILITY_VARIABLE] == "false"
        raise RuntimeError(errors[what])

    return mock.patch.object(torch._C, "_gds_register_handle", refuse)


def assert_refused(settings, cause, **arguments):
    model = layers(2)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises((OSError, RuntimeError), match=f"(?s){cause}.*or remove aio.use_gds"):
        ZeroEngine(model, settings, optimizer=adamw, **arguments)
    assert all(type(param) is torch.nn.Parameter for param in model.parameters())
    assert_same(model.state_dict(), before, "a refused engine")


@on_ranks(2)
def test_one_rank_without_it_stops_all_before_the_model_changes(tmp_path):
    causes = "nvidia-fs", "O_DIRECT", "without cuFile", "cuFile refuses"
    settings = direct(path=tmp_path)
    with simulated() as simulator:
        for cause in (*causes, "trial has failed", "came back changed"):
            with lacking(cause, simulator) if dist.get_rank() else nullcontext():
                assert_refused(settings, cause)
                with (
                    pytest.raises((OSError, RuntimeError), match=cause),
                    zero.Init(config=settings),
                ):
                    pytest.fail("The model is being built.")
            assert not dist.get_rank() or not swap_files(tmp_path)
        assert gds.COMPATIBILITY_VARIABLE not in os.environ
        assert_refused(settings, "store extension", extensions=Extensions(store=mock.Mock()))
        allowed = mock.patch.dict(os.environ, {gds.COMPATIBILITY_VARIABLE: "true"})
        with lacking("nvidia-fs", simulator), allowed:
            take_step(ZeroEngine(layers(2), settings, optimizer=adamw))
    assert_refused(settings, "runs on cpu")


@on_ranks(1)
def test_without_shards_on_disk_it_has_no_effect():
    with pytest.warns(ConfigWarning, match="aio.use_gds: has no effect"):
        load_config(direct(store="host"))
    settings = direct(store="weights on nvme")
    settings["zero_optimization"]["offload_param"]["max_in_cpu"] = 10**9
    with pytest.warns(ConfigWarning, match="aio.use_gds: has no effect.*max_in_cpu"):
        take_step(ZeroEngine(layers(2), settings, optimizer=adamw))


@on_ranks(1)
def test_init_a_forecast_a_fork_and_the_end(tmp_path):
    settings = direct(path=tmp_path)
    with simulated() as simulator:
        cufile = simulator.cufile
        with zero.Init(config=settings):
            model = LanguageModel(layers=1)
        assert cufile.moved["write"] > 4096 and not cufile.buffers
        forecast(model, settings, optimizer=adamw)
        engine = ZeroEngine(model, settings, optimizer=adamw)

        def child():
            assert not swap_files(tmp_path)
            engine._parts.runtime.resources.stores.disks[0]._buffers._idle.clear()

        for step in range(2):
            engine.backward(language_loss(engine, 0, step))
            engine.step()
            in_child(child)
        engine.destroy()
        gc.collect()
        assert not cufile.buffers and not cufile.handles and not swap_files(tmp_path)

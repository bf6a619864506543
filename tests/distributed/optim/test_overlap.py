"""The overlapped update gives the serial one's bits, whatever the script does.

ROUNDS=20 makes a long run, from the seed FIRST.
"""

import itertools
import os
import random
import threading
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss, square_loss, stack
from offloading import assert_same, layers, take_step
from oracle import Twins, adamw, config, sgd
from overlapping import EVENTS, HeldWorker, Script, let_the_worker_finish, overlapped
from ranks import on_ranks
from stores import device_for, offloaded
from tiers import slow

from zeroimpl import FusedLion, ZeroEngine
from zeroimpl.config.findings import ConfigWarning
from zeroimpl.optim.overlap.jobs import JobQueue
from zeroimpl.optim.tiles import Tile
from zeroimpl.schedule import deferred

lion, adagrad = partial(FusedLion, lr=0.01), partial(torch.optim.Adagrad, lr=0.01)
FIRST, ROUNDS = int(os.environ.get("FIRST", 0)), int(os.environ.get("ROUNDS", 1))


def play(settings, optimizer, folder, seed):
    """Run every event, each after a step that makes the engine expect nothing of the kind."""
    script, dice = Script(settings, optimizer, folder), random.Random(seed)
    script.plain()
    for event in dice.sample(EVENTS, len(EVENTS)):
        script.plain()
        script.is_patient = dice.random() < 0.7
        getattr(script, event)()
        script.seen.append(event)
    early = script.engine.stats().early_updates
    script.finish()
    return script.seen, early


@pytest.mark.parametrize(
    ("ranks", "stage", "precision", "store", "optimizer", "accumulation"),
    [
        (2, 3, "bf16", "nvme", adamw, 1),
        (2, 2, "fp16", "host", lion, 1),
        (2, 1, "bf16", "nvme", adagrad, 2),
        (1, 2, "bf16", "nvme, simulated", adamw, 1),
        (1, 3, "fp32", "optimizer on host, simulated", adagrad, 1),
        slow(3, 3, "fp32", "optimizer on nvme", sgd, 2),
        slow(2, 1, "bf16", "host, simulated", adamw, 1),
        slow(2, 3, "bf16", "host, simulated", lion, 1),
        slow(2, 3, "fp32", "nvme, simulated", adamw, 1),
        slow(2, 0, "bf16", "nvme", sgd, 1),
    ],
)
@pytest.mark.parametrize("seed", range(FIRST, FIRST + ROUNDS))
@on_ranks()
def test_the_same_bits(tmp_path, seed, ranks, stage, precision, store, optimizer, accumulation):
    warnings.simplefilter("ignore")
    top = {"gradient_clipping": 20.0, "gradient_accumulation_steps": accumulation}
    results = []
    for update in (False, True):
        with device_for(store):
            settings = overlapped(stage, precision, store, update, **top)
            results.append(play(settings, optimizer, tmp_path / str(update), seed))
    (expected, never), (actual, early) = results
    last = "the start"
    for mine, theirs in zip(actual, expected, strict=True):
        if isinstance(mine, str):
            last = mine
        else:
            message = f"A value differs in the event after {last}."
            torch.testing.assert_close(mine, theirs, rtol=0, atol=0, equal_nan=True, msg=message)
    assert never == 0 and early > len(EVENTS)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_like_plain_pytorch(stage):
    twins = Twins(LanguageModel(), overlapped(stage, "bf16", "nvme"), adamw)
    twins.train(language_loss, steps=4, check_gradients=False, check_weights=False).check_weights()


class Backwards(torch.nn.Sequential):
    def forward(self, x):
        for layer in reversed(self):
            x = layer(x)
        return x


@pytest.mark.parametrize(("stage", "store"), [(1, "nvme"), (2, "host"), (3, "nvme")])
@on_ranks(2)
def test_forward_begins_before_the_update_ends_and_sets_its_order(stage, store):
    settings = overlapped(stage, "fp32", store, gradient_clipping=1e-6)
    engine = ZeroEngine(Backwards(*layers(5, 32)), settings, optimizer=adamw)
    x = torch.ones(32, requires_grad=True)
    for _ in range(2):
        engine.backward(engine(x).sum())
        engine.wait_for_update() if _ else engine.step()
    worker, updated_by_then = HeldWorker("0"), []

    def after_the_second_layer(*_):
        updated_by_then.extend(worker.updated)
        worker.release()

    engine.module[3].register_forward_hook(after_the_second_layer)
    with worker.patch:
        engine.step()
        engine(x)
    assert "3" in updated_by_then and "0" not in updated_by_then
    assert worker.updated == list("43210")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("tiles_missed", [0, 1])
@on_ranks(2)
def test_a_gather_has_its_weights_from_the_worker_unless_that_has_begun(precision, tiles_missed):
    def run(update):
        torch.manual_seed(0)
        settings = overlapped(3, precision, "nvme", update, gradient_clipping=1e-6)
        engine = ZeroEngine(layers(3, 128), settings, optimizer=adamw)
        x = torch.ones(128, dtype=engine.module[0].weight.dtype)
        take_step(engine)
        engine.backward(engine(x).sum())
        tiles, is_held, awaited = itertools.count(), threading.Event(), threading.Event()

        def held(*arguments):
            if update and next(tiles) == tiles_missed:
                is_held.set()
                assert awaited.wait(30)
            open_tile(*arguments)

        before, open_tile, wait = engine.stats().forwarded_bytes, Tile.__init__, JobQueue.wait
        with mock.patch.object(Tile, "__init__", held):
            engine.step()
            assert not update or is_held.wait(30)
            with mock.patch.object(JobQueue, "wait", lambda *job: (awaited.set(), wait(*job))):
                output = engine(x)
        return output, (engine.stats().forwarded_bytes - before) / (128 * 128 // 2 * x.itemsize)

    (expected, _), (actual, shards_forwarded) = run(False), run(True)
    assert torch.equal(actual, expected)
    assert shards_forwarded == 3 - tiles_missed


@on_ranks(2)
def test_the_rate_and_betas_are_those_of_the_step_that_was_called():
    results = []
    for update in (False, True):
        torch.manual_seed(0)
        engine = ZeroEngine(layers(3, 32), overlapped(3, "fp32", "nvme", update), optimizer=adamw)
        group, worker = engine.optimizer.param_groups[0], HeldWorker("0" if update else None)
        group["lr"] = torch.tensor(0.01)
        with worker.patch:
            take_step(engine)
            group["lr"].fill_(5.0)
            group.update(betas=(0.1, 0.2), weight_decay=0.9)
            worker.release()
            results.append(engine.full_state_dict())
    assert_same(*results, "overlap")


@on_ranks(2)
def test_options_that_the_kernel_refuses_raise_in_the_step_and_lose_nothing():
    engine = ZeroEngine(layers(2, 32), overlapped(3, "fp32", "nvme"), optimizer=adamw)
    take_step(engine)
    before, group = engine.full_state_dict(), engine.optimizer.param_groups[0]
    group["betas"] = (1.5, 0.9)
    with pytest.raises(ValueError, match="betas"):
        take_step(engine)
    assert_same(engine.full_state_dict(), before, "a refused step")
    group["betas"] = (0.9, 0.9)
    take_step(engine)
    assert engine.optimizer.state[engine.module[0].weight]["step"] == 2


@on_ranks(2)
def test_one_rank_can_evaluate_alone_while_its_peer_waits_elsewhere():
    twins = Twins(stack(3), overlapped(2, "fp32", "nvme"), adamw)
    with mock.patch.object(deferred, "GRACE_SECONDS", 0.05):
        twins.train(square_loss, steps=2, check_gradients=False, check_weights=False)
        if dist.get_rank() == 0:
            with torch.no_grad():
                square_loss(twins.engine, 0, 0)
        dist.barrier()
    twins.check_weights()


def early_updates(engine, steps, factor=1.0):
    before = engine.stats().early_updates
    for step in range(steps):
        engine.backward(square_loss(engine, dist.get_rank(), step) * factor)
        let_the_worker_finish(engine)
        engine.step()
    return engine.stats().early_updates - before


@on_ranks(2)
def test_guessing_follows_the_clipping():
    settings = offloaded(config(3, gradient_clipping=50), "nvme")
    engine = ZeroEngine(stack(4), settings, optimizer=adamw)
    assert early_updates(engine, 2, factor=1e4) == 0 == engine.memory().spare
    assert early_updates(engine, 3) == 2 * 4
    assert early_updates(engine, 1, factor=1e4) == 0
    written = engine.stats().disk_written_bytes
    assert early_updates(engine, 1, factor=1e4) == 0
    clipped = engine.stats().disk_written_bytes - written
    early_updates(engine, 1)
    written = engine.stats().disk_written_bytes
    assert early_updates(engine, 1) == 4
    assert engine.stats().disk_written_bytes - written == clipped


@pytest.mark.parametrize("store", ["host", "nvme"])
@on_ranks(2)
def test_spares_keep_to_their_room(store):
    def run(**overlap):
        settings = offloaded(config(3, own={"overlap": {"update": True, **overlap}}), store)
        engine = ZeroEngine(layers(8, 128), settings, optimizer=adamw)
        take_step(engine)
        return engine.memory().spare / (12 * 128 * 128 // 2)

    assert run() == (8 if store == "nvme" else 0)
    assert run(spare_bytes=0) == 0
    assert run(spare_bytes=int(3.5 * 12 * 128 * 128 // 2)) == 3
    with mock.patch("zeroimpl.aio.SwapFile.free_bytes", lambda _: 4 * 2 * 12 * 128 * 128 // 2):
        assert run() == (2 if store == "nvme" else 0)


@on_ranks(2)
def test_a_fork_finds_the_update_complete():
    engine = ZeroEngine(layers(3, 32), overlapped(3, "fp32", "host"), optimizer=adamw)
    worker, (reader, writer) = HeldWorker("2"), os.pipe()
    with worker.patch:
        take_step(engine)
        moment = engine.optimizer.state[engine.module[2].weight]["exp_avg"]
        threading.Timer(0.05, worker.release).start()
        if (pid := os.fork()) == 0:
            os.write(writer, b"%d" % moment.count_nonzero())
            os._exit(0)
    os.waitpid(pid, 0)
    os.close(writer)
    assert int(os.read(reader, 20)) == moment.count_nonzero() > 0
    os.close(reader)


@on_ranks(2)
def test_asking_for_overlap_with_another_optimizer_is_refused():
    with pytest.raises(ValueError, match="RMSprop does not run on the fused kernel"):
        ZeroEngine(stack(1), overlapped(3, "fp32", "nvme"), optimizer=torch.optim.RMSprop)


@on_ranks(1)
def test_keys_for_a_worker_that_the_optimizer_or_the_device_rules_out_are_reported():
    for store, optimizer, key, reason in [
        ("nvme", torch.optim.RMSprop, "threads", "this RMSprop"),
        ("host", adamw, "spare_bytes", "a CPU rank"),
    ]:
        settings = offloaded(config(3, own={"overlap": {key: 2}}), store)
        with pytest.warns(ConfigWarning, match=f"overlap.{key}: has no effect: {reason}"):
            ZeroEngine(stack(1), settings, optimizer=optimizer)

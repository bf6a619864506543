"""Offloading: every store gives the same bits, and holds and moves the bytes that it should."""

import copy
import gc
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import LanguageModel, language_loss, size, square_loss, stack
from offloading import assert_same, layers, nadam, take_step
from oracle import Twins, adamw, config
from ranks import on_ranks
from safetensors.torch import save_file
from simulated import simulated
from stores import STORES, device_for, offloaded
from tiers import slow
from torch import nn

from zeroimpl import OffloadStateTypeEnum, ZeroEngine, utils, zero
from zeroimpl.storage.locations import TILE


class OwnCodeSgd(torch.optim.SGD):
    """A subclass runs its own `step` on tiles, and makes its state there."""


def unfused(params):
    return OwnCodeSgd(params, lr=0.05, momentum=0.9, weight_decay=0.01)


def wide():
    """Shards of several tiles, and a parameter in the middle of one that is never used."""
    torch.manual_seed(0)
    model = LanguageModel(layers=3, width=67, hidden=131)
    model.blocks[1].norm.spare = nn.Parameter(torch.randn(45))
    return model


def trained(settings, optimizer, steps=3):
    """Weights, masters, state and norms after a few steps."""
    engine, norms = ZeroEngine(wide(), settings, optimizer=optimizer), []
    for step in range(steps * engine.gradient_accumulation_steps()):
        engine.backward(language_loss(engine, dist.get_rank(), step))
        engine.step()
        norms.append(engine.get_global_grad_norm())
    assert norms[-1] > engine.gradient_clipping()
    result = engine.full_state_dict()
    key = "momentum_buffer" if optimizer is unfused else "exp_avg_sq"
    for name in ("embed.weight", "blocks.1.up.weight"):
        param = engine.module.get_parameter(name)
        result[f"master of {name}"] = utils.safe_get_full_fp32_param(param)
        result[f"state of {name}"] = utils.safe_get_full_optimizer_state(param, key)
    return result, engine


@pytest.mark.parametrize(
    ("stage", "ranks", "precision", "optimizer"),
    [
        *((stage, 2, "bf16", adamw) for stage in (2, 3)),
        *(slow(stage, 2, "bf16", adamw) for stage in (0, 1)),
        (3, 2, "fp32", adamw),
        (3, 2, "fp16", nadam),
        (2, 2, "fp32", unfused),
        (1, 2, "fp16", nadam),
        slow(3, 3, "bf16", adamw),
    ],
)
@on_ranks()
def test_every_store_and_tile_size_gives_the_same_bits(stage, ranks, precision, optimizer):
    def settings(tile):
        top = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
        return config(stage, precision, zero={"sub_group_size": tile}, **top)

    expected = {}  # NCCL adds in another order than CPU ranks do
    for store in ("device", "device, simulated"):
        with device_for(store):
            expected["simulated" in store], _ = trained(settings(None), optimizer, steps=2)
    stores = [name for name in STORES if stage == 3 or not name.startswith("weights")]
    tiles = itertools.cycle((1, 1e9) if stage % 2 else (1e9, 1))  # two stages give a store both
    combinations = [
        (store, tile)
        for store in stores
        for tile in ((1, 1e9) if store.startswith("weights") else (next(tiles),))
    ]
    if (ranks, precision) != (2, "bf16"):
        combinations = [("nvme", 1), ("nvme", 1e9), ("host, simulated", 1), ("nvme, simulated", 1)]
    for store, tile in combinations:
        with device_for(store):
            actual, engine = trained(offloaded(settings(tile), store), optimizer, steps=2)
        assert_same(actual, expected["simulated" in store], f"{store} and tiles of {tile}")
        assert (engine.stats().disk_written_bytes > 0) == ("nvme" in store)
        assert (engine.memory().peak_staging > 0) == (
            "nvme" in store
            or "optimizer on host" in store
            or (store == "host, simulated" and stage < 3)
        )


@pytest.mark.parametrize(("stages", "accumulation"), [((0, 1, 2, 3), 1), ((0, 1), 3), ((2, 3), 3)])
@on_ranks(2)
def test_stages_that_add_in_one_order_give_the_same_bits(stages, accumulation):
    top = {"gradient_accumulation_steps": accumulation, "gradient_clipping": 0.1}
    first, *others = (
        trained(offloaded(config(stage, "bf16", **top), "nvme"), adamw)[0] for stage in stages
    )
    for stage, other in zip(stages[1:], others, strict=True):
        assert_same(other, first, f"stage {stage}")


@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_offloaded_accumulation_matches_plain_pytorch(stage):
    settings = config(stage, gradient_accumulation_steps=4, gradient_clipping=0.3)
    Twins(LanguageModel(), offloaded(settings, "nvme"), adamw).train(language_loss, steps=2)


@pytest.mark.parametrize("store", ["nvme", "host, simulated"])
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_several_backwards_before_one_step_all_count(stage, store):
    with device_for(store):
        twins = Twins(stack(), offloaded(config(stage), store))
        for boundary in (False, True):
            twins.engine.set_gradient_accumulation_boundary(boundary)
            twins.engine.backward(square_loss(twins.engine, twins.rank, twins.micro_step))
            twins.plain_backward(square_loss)
        twins.step()


@pytest.mark.parametrize(
    "options",
    [
        {"buffer_count": 1},
        {"pipeline_read": False, "pipeline_write": False},
        {"ratio": 0.4},
        {"pin_memory": False},
    ],
    ids=str,
)
@on_ranks(2)
def test_no_option_changes_a_bit(options):
    settings = config(3, "bf16", zero={"sub_group_size": 1}, gradient_clipping=0.1)
    expected, _ = trained(settings, adamw)
    with simulated():
        actual, _ = trained(offloaded(settings, "nvme", **options), adamw)
    assert_same(actual, expected, options)


@pytest.mark.filterwarnings("ignore::zeroimpl.ConfigWarning")
@on_ranks(2)
def test_the_pool_cannot_run_out():
    settings = offloaded(config(3), "nvme")
    settings["zero_optimization"]["offload_param"].update(buffer_count=2, buffer_size=1)
    with pytest.warns(match="buffer_size"):
        twins = Twins(nn.Sequential(*(nn.Linear(45, 45) for _ in range(8))), settings, adamw)
    twins.train(lambda model, rank, step: square_loss(model, rank, step, 45))


# Where the bytes are, and how many move


def disk_traffic(engine, action):
    before = engine.stats()
    action()
    after = engine.stats()
    read = after.disk_read_bytes - before.disk_read_bytes
    read += after.forwarded_bytes - before.forwarded_bytes
    return read, after.disk_written_bytes - before.disk_written_bytes


@pytest.mark.parametrize(("precision", "read", "written"), [("fp32", 24, 16), ("bf16", 18, 16)])
@on_ranks(2)
def test_a_step_moves_each_byte_as_seldom_as_it_can(precision, read, written):
    engine = ZeroEngine(layers(), offloaded(config(3, precision), "nvme"), optimizer=adamw)
    mine, memory = size(engine) // 2, engine.memory()
    assert memory.on_disk == memory.model_state == 16 * mine
    take_step(engine)
    kept_for_backward = mine // 8 * engine.module[0].weight.itemsize
    expected = read * mine - kept_for_backward, written * mine
    assert disk_traffic(engine, lambda: take_step(engine)) == expected


@on_ranks(2)
def test_frozen_weights_are_written_once():
    model = layers().requires_grad_(False)
    model[3].requires_grad_(True)
    engine = ZeroEngine(model, offloaded(config(3), "weights on nvme"), optimizer=adamw)
    shard = 2 * model[3].weight.numel()
    assert engine.stats().disk_written_bytes == 8 * shard
    for step in range(3):
        take_step(engine, step)
        dict(engine.named_full_parameters())
        assert model[0].weight.data.norm() > 0
    assert engine.stats().disk_written_bytes == (8 + 3) * shard


@on_ranks(2)
def test_reading_the_masters_writes_nothing_and_reads_each_piece_alone():
    settings = offloaded(config(2, "bf16", own={"min_unit_size": 1e8}), "nvme")
    engine = ZeroEngine(layers(), settings, optimizer=adamw)
    assert len(engine.plan.units) == 1
    assert disk_traffic(engine, engine.optimizer.state_dict) == (2 * 4 * size(engine) // 2, 0)


@pytest.mark.parametrize("ahead", [1, 3])
@on_ranks(2)
def test_reads_run_ahead_of_the_gathers(ahead):
    settings = offloaded(config(3), "weights on nvme")
    settings["zero_optimization"]["offload_param"]["buffer_count"] = ahead
    engine, seen = ZeroEngine(layers(), settings, optimizer=adamw), []
    take_step(engine)
    engine.module[0].register_forward_hook(lambda *_: seen.append(engine.stats()))
    before = engine.stats()
    take_step(engine)
    gathers = seen[0].gathers.total() - before.gathers.total()
    shards_read = (seen[0].disk_read_bytes - before.disk_read_bytes) / (2 * 128 * 128)
    assert (gathers, shards_read) == (2, 2 + ahead)


@on_ranks(2)
def test_the_step_reads_ahead_and_writes_behind_within_bounds():
    def peak(**options):
        settings = offloaded(config(2), "optimizer on nvme", **options)
        engine = ZeroEngine(layers(2, 2048), settings, optimizer=adamw)
        take_step(engine)
        engine.wait_for_update()
        return engine.memory().peak_staging / (4 * TILE)

    # A tile is a gradient and two moments, and a gradient on its way out is two tiles long.
    assert peak(pipeline_read=False, pipeline_write=False) <= 2 * 3 + 2 * 2
    assert peak(buffer_count=3) >= 4 * 3


@pytest.mark.parametrize("ratio", [0, 0.25, 0.6, 1])
@on_ranks(2)
def test_ratio_leaves_part_of_the_update_on_the_device(ratio):
    engine = ZeroEngine(layers(20), offloaded(config(2), "host", ratio=ratio), optimizer=adamw)
    memory = engine.memory()
    assert memory.on_host == ratio * (memory.optimizer + memory.gradients)


@on_ranks(2)
def test_max_in_cpu_keeps_so_many_elements_off_the_disk():
    settings, shard = offloaded(config(3), "weights on nvme"), 128 * 128 // 2
    settings["zero_optimization"]["offload_param"]["max_in_cpu"] = 3 * shard + 1
    memory = ZeroEngine(layers(), settings).memory()
    assert (memory.on_host, memory.on_disk) == (4 * 3 * shard, 4 * 5 * shard)


@pytest.mark.parametrize("pin", [True, False])
@on_ranks(2)
def test_only_what_is_copied_is_pinned_and_pinned_buffers_are_reused(pin):
    settings = offloaded(config(2, "bf16"), "host", pin_memory=pin)
    settings["zero_optimization"]["offload_param"] = {"device": "none", "pin_memory": False}
    with simulated() as simulator:
        engine = ZeroEngine(layers(), settings, optimizer=adamw)
        for step in range(3):
            take_step(engine, step)
        memory, pinned = engine.memory(), simulator.memory.bytes("pinned")
        assert pinned == pin * (memory.gradients + memory.staging)
        with mock.patch.object(simulator.device, "pin", side_effect=AssertionError):
            take_step(engine)
            engine.wait_for_update()
        del engine
        gc.collect()
        assert not simulator.memory.bytes("pinned")


# The rest of the engine, on offloaded state


@pytest.mark.parametrize("store", ["nvme", "host, simulated"])
@pytest.mark.parametrize("optimizer", [adamw, unfused])
@on_ranks(2)
def test_edits_and_a_resume_reach_offloaded_state(store, optimizer):
    def run(settings):
        def build():
            return ZeroEngine(wide(), settings, optimizer=optimizer)

        engine, average = build(), ZeroEngine(wide(), settings)
        key = "momentum_buffer" if optimizer is unfused else "exp_avg"
        for step in range(4):
            up, down = engine.blocks[0].up, engine.blocks[2].down
            engine.backward(language_loss(engine, dist.get_rank(), step))
            up.weight.grad.mul_(3)
            utils.safe_set_full_grad(down.bias, torch.ones(67))
            engine.step()
            with torch.no_grad():
                up.bias.add_(0.25)
            utils.safe_set_full_optimizer_state(down.weight, torch.ones(67, 131), key)
            average.lerp_(engine, 0.5)
            if step == 1:
                weights = engine.full_state_dict()
                state, engine = copy.deepcopy(engine.optimizer.state_dict()), build()
                engine.module.load_state_dict(weights)
                engine.optimizer.load_state_dict(state)
        norm = torch.tensor(engine.get_global_grad_norm())
        averaged = {f"average {name}": value for name, value in average.full_state_dict().items()}
        engine.destroy()
        return {**engine.module.state_dict(), **averaged, "norm": norm}

    settings = config(3, "bf16", gradient_clipping=0.1)
    expected = run(settings)
    with device_for(store):
        assert_same(run(offloaded(settings, store)), expected, store)


@on_ranks(2)
def test_an_overflow_on_one_rank_is_found_on_disk():
    engine = ZeroEngine(layers(), offloaded(config(3, "bf16"), "nvme"), optimizer=adamw)
    before = engine.full_state_dict()
    if dist.get_rank():
        engine.module[2].weight.register_hook(lambda grad: grad + torch.inf)
    take_step(engine)
    assert engine.skipped_steps == 1
    assert_same(engine.full_state_dict(), before, "a skipped step")


@on_ranks(2)
def test_state_on_disk_says_how_to_read_it():
    engine = ZeroEngine(layers(), offloaded(config(3), "nvme"), optimizer=adamw)
    take_step(engine)
    with pytest.raises(AttributeError, match="safe_get_local_optimizer_state"):
        engine.optimizer.state[engine.module[0].weight]["exp_avg"].norm()


def stored(model):
    stores = vars(model[0].weight)["_zeroimpl_info"].unit.resources.stores
    return {kind: stores.bytes(kind).total() for kind in ("device", "host", "disk")}


@pytest.mark.parametrize(
    ("remote_device", "kind"),
    [(None, "disk"), ("nvme", "disk"), ("cpu", "host"), ("none", "device")],
)
@on_ranks(2)
def test_init_builds_straight_into_a_store(remote_device, kind):
    settings = offloaded(config(3, "bf16"), "nvme")
    expected = layers().bfloat16().state_dict()
    torch.manual_seed(0)
    with zero.Init(config=settings, remote_device=remote_device):
        model = layers()
    gc.collect()
    assert stored(model) == {"device": 0, "host": 0, "disk": 0, kind: size(model)}
    assert_same(ZeroEngine(model, settings).full_state_dict(), expected, kind)


@on_ranks(2)
def test_init_refuses_a_store_that_it_cannot_use():
    with pytest.raises(ValueError, match="nvme_path"), zero.Init(remote_device="nvme"):
        pass
    with pytest.raises(ValueError, match="outermost"), zero.Init(), zero.Init(remote_device="cpu"):
        pass


@on_ranks(2)
def test_safetensors_load_straight_to_disk(tmp_path):
    expected, settings = layers().state_dict(), offloaded(config(3), "nvme")
    save_file(expected, path := tmp_path / f"{dist.get_rank()}.safetensors")
    with torch.device("meta"):
        model = layers()
    zero.load_safetensors(model, path, config=settings)
    assert stored(model) == {"device": 0, "host": 0, "disk": 2 * size(model)}
    assert_same(ZeroEngine(model, settings).full_state_dict(), expected, "a load")


# offload_states and reload_states


@pytest.mark.parametrize("optimizer", [adamw, unfused])
@pytest.mark.parametrize("stage", [slow(1), slow(2), 3])
@on_ranks(2)
def test_states_may_leave_the_device_at_any_time_between_passes(stage, optimizer):
    with simulated():
        train_with_states_away(stage, optimizer)


def train_with_states_away(stage, optimizer):
    settings = config(stage, gradient_accumulation_steps=2)
    twins = Twins(LanguageModel(), settings, optimizer).train(language_loss, steps=1)
    engine = twins.engine
    for reload in (True, False):
        engine.offload_states()
        memory = engine.memory()
        assert (memory.on_host, memory.buffers) == (memory.model_state, 0)
        for micro in range(2):
            if reload:
                engine.reload_states()
                assert engine.memory().on_host == 0
            engine.backward(language_loss(engine, twins.rank, twins.micro_step))
            twins.plain_backward(language_loss, 1 / 2)
            engine.offload_states(non_blocking=True)
            if not micro:
                engine.step()
        twins.step()


@on_ranks(2)
def test_weights_that_someone_has_a_view_of_stay_on_the_device():
    with simulated():
        engine = ZeroEngine(layers(2), config(2), optimizer=adamw)
        view = engine.module[0].weight.detach()
        engine.offload_states(["lp_params"])
        assert engine.memory().on_host == view.nbytes
        take_step(engine)
        assert torch.equal(view, engine.module[0].weight)


@on_ranks(2)
def test_offload_states_moves_the_kinds_that_it_is_given():
    with simulated() as simulator:
        engine = ZeroEngine(layers(), config(3, "bf16"), optimizer=adamw)
        take_step(engine)
        kinds, mine = OffloadStateTypeEnum, size(engine) // 2
        for kind, itemsize in (("optim_states", 8), (kinds.hp_params, 4), (kinds.lp_params, 2)):
            for pin in (True, False):
                engine.offload_states([kind], pin_memory=pin)
                assert engine.memory().on_host == itemsize * mine
                assert simulator.memory.bytes("pinned") == pin * itemsize * mine
                engine.reload_states()
    with pytest.raises(ValueError, match="optim_states"):
        engine.offload_states(["optimizer"])
    with pytest.raises(ValueError, match="offload blocks"):
        engine.offload_states(device="nvme")

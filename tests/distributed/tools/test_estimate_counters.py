"""The rows of `zeroimpl estimate` equal the counters of real ranks that train the same model."""

import json
import re
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from clusters import FEEDBACK, HYBRID, ZEROPP, traffic
from estimating import checked_row, estimator_for, with_weights, write_model
from overlapping import let_the_worker_finish
from simulated import simulated
from tiers import slow

from zeroimpl import initialize
from zeroimpl.tools.estimate.job import Setting
from zeroimpl.tools.estimate.models import loss_of

STAGES = [Setting(stage) for stage in range(4)]
ALL_ON_DISK = Setting(3, "disk", "disk")
SPLIT_BLOCKS = {"zeroimpl": {"max_unit_size": 1500, "min_unit_size": 300}}
CLIPPED, UNCLIPPED = {"gradient_clipping": 1e-6}, {"gradient_clipping": 0}
SOME_SPARES = {"zeroimpl": {"overlap": {"spare_bytes": 100_000}}}
DEEPSPEEDS_BUDGETS = {
    "stage3_max_reuse_distance": 12000,
    "stage3_prefetch_bucket_size": 9000,
    "stage3_param_persistence_threshold": 30,
    "reduce_bucket_size": 9000,
}


def train(path, config, checkpointing, on_gpu):
    """Return the memory, and the traffic of a step once the order of collectives is learnt."""
    with simulated() if on_gpu else nullcontext():
        model = with_weights(path, checkpointing)
        engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=config)
        generator = torch.Generator().manual_seed(dist.get_rank())

        def step():
            for _ in range(engine.gradient_accumulation_steps()):
                engine.backward(loss_of(model, torch.randint(101, (2, 7), generator=generator)))
                let_the_worker_finish(engine)  # or the step withdraws the guesses not yet begun
                engine.step()
            assert engine.was_step_applied()

        for _ in range(1 + ("stage3_max_reuse_distance" in config["zero_optimization"])):
            step()
        copies = [engine._parts.runtime.resources.stores.copy_engine]
        if (overlap := engine._parts.stepper.overlap) is not None:
            copies.append(overlap.queue.lane.copy_engine)
        let_the_worker_finish(engine)
        copied = sum(each.copied_bytes for each in copies)
        counted, memory = traffic(engine, step), engine.memory()
        counted["host_bytes"] = sum(each.copied_bytes for each in copies) - copied
        engine.destroy()
    return memory, counted


# The model, the flags, a base config, and the settings that are trained.
CASES = [
    ("gpt2", "--cpu-ranks 1 --precision fp32", {}, [Setting(0), ALL_ON_DISK]),
    (
        "gpt2",
        "--cpu-ranks 2 --precision fp32",
        {},
        [*STAGES, Setting(2, "disk"), Setting(3, "disk")],
    ),
    ("llama", "--cpu-ranks 2 --checkpointing", SPLIT_BLOCKS, [Setting(2), Setting(3), ALL_ON_DISK]),
    (
        "llama",
        "--gpus 2 --nodes 2",
        {},
        [Setting(1, "host"), Setting(3, "host", "host"), Setting(3, "disk", "host")],
    ),
    (
        "untied gpt2",
        "--cpu-ranks 3 --nodes 3 --accumulation 4",
        {},
        [Setting(1, "disk"), ALL_ON_DISK],
    ),
    (
        "gpt2",
        "--gpus 2",
        {
            "bf16": {"enabled": True, "bf16_master_weights_and_grads": True},
            "zeroimpl": {"overlap": {"update": False}},
        },
        [Setting(3, "host")],
    ),
    ("gpt2", "--cpu-ranks 2", UNCLIPPED, [Setting(1, "disk"), Setting(3, "disk"), ALL_ON_DISK]),
    (
        "llama",
        "--gpus 2 --nodes 2",
        UNCLIPPED | SOME_SPARES,
        [Setting(2, "host"), Setting(3, "disk", "host")],
    ),
    ("gpt2", "--cpu-ranks 2 --accumulation 9", {}, STAGES[:2]),
    ("tied llama", "--cpu-ranks 3 --checkpointing --precision fp32", {}, [Setting(1), Setting(3)]),
    ("llama", "--cpu-ranks 3", {"zero_optimization": DEEPSPEEDS_BUDGETS}, [Setting(2), Setting(3)]),
    (
        "tied llama",
        "--cpu-ranks 4 --nodes 2 --accumulation 2",
        {"zero_optimization": ZEROPP | FEEDBACK},
        [Setting(3)],
    ),
    (
        "gpt2",
        "--cpu-ranks 4 --nodes 2 --accumulation 2",
        {"zero_optimization": HYBRID, "optimizer": {"type": "Lion"}},
        [Setting(2)],
    ),
]


@pytest.mark.parametrize(
    ("name", "flags", "base", "settings"),
    [slow(*case) if re.search("--cpu-ranks [34]", case[1]) else case for case in CASES],
)
def test_state_and_traffic_equal_the_counters(name, flags, base, settings, tmp_path):
    path, clips = write_model(tmp_path, name), "gradient_clipping" not in base
    base = json.dumps({"bf16": {"enabled": True}} | CLIPPED | base)
    more = "--sequence-length", 7, "--micro-batch", 2, "--nvme-path", tmp_path, "--config", base
    estimator = estimator_for(path, *flags.split(), *more)
    for setting in settings:
        row, memory, _ = checked_row(estimator, setting, train, path)
        assert memory.spare == (0 if clips else row.spare) and (clips or row.spare), setting
        assert memory.peak_staging <= row.peak_staging, setting
        if estimator.job.cluster.ranks < 4:  # hierarchical collectives' buffers are only bounded
            assert row.peak_buffers == memory.peak_buffers, setting

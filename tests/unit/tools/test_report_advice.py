"""The report's advice, on invented traces whose times are exact."""

import pytest
from report_traces import NUMEL, applied, changes_of, invent, run_of

from zeroimpl.config import load_config
from zeroimpl.tools.report.advice import advise, to_save_memory

SLOW_GATHERS, SLOW_REDUCTIONS = {"link": {"gather": 3000}}, {"link": {"reduce": 3000}}
NVME = {"device": "nvme", "nvme_path": "/swap"}
CLUSTER = {"ranks": 4, "nodes": 2}


def test_a_run_that_hardly_waits_needs_no_change(tmp_path):
    assert advise(run_of(tmp_path, invent(link={"gather": 100, "reduce": 100}))) == []


@pytest.mark.parametrize(
    ("zero", "job", "advised", "not_advised"),
    [
        ({"overlap_comm": False}, SLOW_GATHERS, {"overlap_comm": True}, ["prefetch_bucket_size"]),
        (
            {"prefetch_bucket_size": 0},
            SLOW_GATHERS,
            {"prefetch_bucket_size": 3_200_000, "max_reuse_distance": 26_000_000},
            ["overlap_comm", "mics_shard_size", "zero_quantized_weights", "max_live_parameters"],
        ),
        ({"max_reuse_distance": 10**9}, SLOW_GATHERS, {}, ["max_reuse_distance"]),
        ({"max_live_parameters": NUMEL}, SLOW_GATHERS, {"max_live_parameters": 28_000_000}, []),
        ({}, SLOW_GATHERS | {"ranks": 1}, {"stage": 2}, ["max_reuse_distance"]),
        (
            {},
            SLOW_GATHERS | CLUSTER,
            {"mics_shard_size": 2, "zero_hpz_partition_size": 2, "zero_quantized_weights": True},
            ["zero_quantized_gradients"],
        ),
        (
            {"mics_shard_size": 2},
            SLOW_GATHERS | CLUSTER,
            {},
            ["mics_shard_size", "zero_hpz_partition_size", "mics_hierarchical_params_gather"],
        ),
        ({}, SLOW_GATHERS | CLUSTER | {"device": "cuda"}, {}, ["mics_hierarchical_params_gather"]),
        (
            {"stage": 2},
            SLOW_REDUCTIONS | {"accumulation": 2},
            {"stage": 1, "reduce_bucket_size": 8_400_000, "communication_data_type": "bf16"},
            ["gradient_accumulation_steps", "prefetch_bucket_size", "zero_quantized_gradients"],
        ),
        (
            {"stage": 1, "reduce_bucket_size": 10**9},
            SLOW_REDUCTIONS | CLUSTER,
            {"gradient_accumulation_steps": 2, "zero_quantized_gradients": True},
            ["stage", "reduce_bucket_size", "mics_shard_size"],
        ),
        (
            {"offload_optimizer": NVME | {"pipeline_read": False}},
            {"link": {"read": 900}},
            {"offload_optimizer.pipeline_read": True, "offload_optimizer.device": "cpu"},
            ["offload_optimizer.pipeline_write", "offload_param.device"],
        ),
        (
            {"offload_optimizer": {"device": "cpu", "pin_memory": False}},
            {"link": {"copy": 900}, "device": "cuda"},
            {"offload_optimizer.pin_memory": True, "offload_optimizer.ratio": 0.5},
            ["offload_param.pin_memory"],
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_advice_fits_the_config(tmp_path, zero, job, advised, not_advised):
    run = run_of(tmp_path, invent(zero, **job))
    (finding,) = advise(run)
    changes = changes_of(finding.remedies)
    assert advised.items() <= changes.items() and not changes.keys() & not_advised
    for remedy in finding.remedies:
        assert 0 < remedy.seconds <= finding.seconds * (1 + 1e-9)
        assert all(run.trace.settings.get(key) != value for key, value in remedy.changes.items())
        config = {"zero_optimization": run.trace.zero.model_dump(exclude_defaults=True)}
        config["zero_optimization"] |= {key: dict(v) for key, v in zero.items() if type(v) is dict}
        load_config(applied(config, remedy.changes))


@pytest.mark.parametrize("link", [0, 900])
def test_a_slow_rank_is_not_taken_for_a_slow_link(tmp_path, link):
    def extra(step, rank, work):
        return 800 * (rank == 2 and work == "forward")

    finding, *others = advise(run_of(tmp_path, invent(ranks=4, link={"gather": link}, extra=extra)))
    assert finding.title == "Rank 2 is slower than the others"
    assert finding.seconds == pytest.approx(6 * 800e-6, rel=0.01)
    assert "4.8 ms more than they do on forward" in finding.evidence
    assert sum(other.seconds for other in others) <= 2.1 * link / 1e6  # the first of each pass


@pytest.mark.parametrize(
    ("job", "topic", "phrase"),
    [
        (
            {"extra": lambda step, rank, work: 500 * (step == rank and work == "forward")},
            "turns",
            "",
        ),
        ({"extra": lambda step, rank, work: 5000 * (work == "outside")}, "outside", "DataLoader"),
        ({"link": {"vote": 400}}, "vote", "larger micro-batch"),
        ({"link": {"vote": 400}, "votes": 3}, "vote", "Trace after three steps"),
        ({"link": {"vote": 400}, "votes": 3, "steps": 4}, "vote", "leaf_module.classes"),
    ],
)
def test_causes_that_no_value_cures(tmp_path, job, topic, phrase):
    (finding,) = advise(run_of(tmp_path, invent(**job)))
    assert finding.topic == topic and phrase in finding.remedies[0].text


def test_following_the_next_stage_frees_what_was_said(tmp_path):
    run = run_of(tmp_path, invent({"stage": 0}))
    saving, remedy = to_save_memory(run)
    after = run_of(tmp_path, invent(changes_of([remedy])))
    assert saving == run.fullest.peak.total - after.fullest.peak.total == 6 * 4 * NUMEL

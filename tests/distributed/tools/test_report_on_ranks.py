"""The report on traces of real ranks: what it attributes, and whether its advice works."""

import pytest
from report_job import NAMES, record
from report_traces import applied, changes_of, invent, report, run_of, saved

from zeroimpl.tools.report import remedies
from zeroimpl.tools.report.advice import advise
from zeroimpl.tools.report.overlap import update_times
from zeroimpl.tools.report.steps import HELD, WORK


def test_real_recomputes_and_inference_are_told_apart(tmp_path):
    config, path = {"zero_optimization": {"stage": 3}}, tmp_path / "real.json"
    record(path, config, recomputes=True)
    run = run_of(tmp_path, path)
    assert run.spent("recompute") > 0 and run.spent(*WORK, *HELD) == pytest.approx(run.seconds)
    waits = [
        i.stall for i in run.rank_steps[-1].intervals if i.stall and i.stall.event.kind == "wait"
    ]
    assert waits and all(stall.is_shared for stall in waits)

    counts = record(path, config, trains=False)[0]
    run = run_of(tmp_path, path)
    assert not run.trains and run.spent("backward", "recompute", "update") == 0
    assert run.moved("gather") == 2 * counts["gather-bytes"] > 0
    page = report(tmp_path, path, saved(tmp_path / "other.json", invent())).read_text()
    assert "One trace has no optimizer step" in page


def test_a_real_overlapped_update_and_the_spares_that_are_advised(tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
    config = {"zero_optimization": zero, "zeroimpl": {"overlap": {"spare_bytes": 0}}}
    config["gradient_clipping"], path = 0, tmp_path / "a.json"
    counts = record(path, config)[0]
    before = run_of(tmp_path, path)
    assert before.spent(*WORK, *HELD) == pytest.approx(before.seconds) and not before.unknown_kinds
    assert [before.moved(k) for k in ("read", "write")] == [
        counts["read-bytes"],
        counts["write-bytes"],
    ]
    assert 0 <= (times := update_times(before)).hidden <= times.busy > 0 == times.early

    key = "zeroimpl.overlap.spare_bytes"
    (remedy,) = (one for one in remedies.for_update(before) if key in one.changes)
    record(path, applied(config, remedy.changes))
    after = run_of(tmp_path, path)
    assert before.offloaded("spare") == 0 < after.offloaded("spare") == after.offloaded("disk")
    assert key not in changes_of(remedies.for_update(after))


def test_a_rank_that_sleeps_is_named(tmp_path):
    record(path := tmp_path / "a.json", {"zero_optimization": {"stage": 2}}, sleeps=0.5)
    (finding,) = (one for one in advise(run_of(tmp_path, path)) if one.topic == "slow-rank")
    assert "in 2 of 2 steps" in finding.evidence
    assert finding.title.startswith("Rank 1 is") and "outside the engine" in finding.evidence


def follow(folder, config, helps, key, **options):
    """Return the runs before and after taking the remedy that changes `key`."""
    record(path := folder / "a.json", config, **options)
    before = run_of(folder, path)
    (remedy,) = (one for one in helps(before) if key in changes_of([one]))
    record(path, applied(config, remedy.changes), **options)
    return before, run_of(folder, path)


def test_following_the_reuse_distance_gathers_each_unit_once(tmp_path):
    zero = {"stage": 3, "max_live_parameters": 30_000}
    config = {"zero_optimization": zero, "gradient_accumulation_steps": 2}
    before, after = follow(tmp_path, config, remedies.for_gathers, "max_reuse_distance")
    assert before.count("gather") > 3 * len(NAMES) == 3 * after.count("gather")
    assert "max_reuse_distance" not in changes_of(remedies.for_gathers(after))


@pytest.mark.parametrize("key", ["prefetch_bucket_size", "max_live_parameters"])
def test_following_the_prefetch_advice_launches_gathers_ahead(tmp_path, key):
    def helps(run):
        return (
            one for one in remedies.for_gathers(run) if "ahead" in one.text or "next" in one.text
        )

    runs = follow(tmp_path, {"zero_optimization": {"stage": 3, key: 0}}, helps, key)
    assert [most_at_once(run, "gather") for run in runs] == [1, 2]


def test_following_the_bucket_size_keeps_more_reductions_in_flight(tmp_path):
    config = {"zero_optimization": {"stage": 2}}
    runs = follow(tmp_path, config, remedies.for_reductions, "reduce_bucket_size")
    assert [most_at_once(run, "reduce") for run in runs] == [1, 4]


def most_at_once(run, kind):
    transfers = run.rank_steps[0].by_kind[kind]
    return max(
        sum(other.start <= one.start < other.end for other in transfers) for one in transfers
    )


def test_following_the_reduce_dtype_halves_the_bytes(tmp_path):
    key, config = "communication_data_type", {"zero_optimization": {"stage": 0}}
    before, after = follow(tmp_path, config, remedies.for_reductions, key)
    assert before.moved("reduce") == 2 * after.moved("reduce")
    assert key not in changes_of(remedies.for_reductions(after))


def test_following_the_unit_size_launches_fewer(tmp_path):
    config, names = {"zero_optimization": {"stage": 2}}, [f"block{n}" for n in range(18)]
    config["zeroimpl"] = {"min_unit_size": 0}
    key = "zeroimpl.min_unit_size"
    before, after = follow(tmp_path, config, remedies.for_reductions, key, names=names)
    assert (before.count("reduce"), after.count("reduce")) == (18, 4)

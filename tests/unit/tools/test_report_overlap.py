"""What the report says of an overlapped update, on invented traces whose times are exact."""

import pytest
from report_traces import NUMEL, applied, changes_of, invent, invent_overlapped, report, run_of

from zeroimpl.config import load_config
from zeroimpl.tools.report.advice import advise
from zeroimpl.tools.report.overlap import update_times
from zeroimpl.tools.report.steps import HELD, WORK

NVME = {"offload_optimizer": {"device": "nvme", "nvme_path": "/swap", "pipeline_read": False}}
SPARES = "zeroimpl.overlap.spare_bytes"
ROOMY = {"zeroimpl": {"overlap": {"spare_bytes": 10**9}}}


def test_hidden_waited_and_wasted(tmp_path):
    trace = invent_overlapped(NVME, early="wasted", obstacle="clipping", reads=2000)
    run = run_of(tmp_path, trace)
    assert [step.number for step in run.steps] == [2, 3] and not run.unknown_kinds
    # The forward waits 3 ms for its first unit, and 2 ms for each of the other three.
    assert run.spent("overlapped") == pytest.approx(9e-3)
    assert run.spent(*WORK, *HELD) == pytest.approx(run.seconds) == pytest.approx(21.01e-3)
    times = update_times(run)
    assert tuple(times) == pytest.approx([14e-3, 5e-3, 2e-3, 2e-3, 8e-3, 0, 0])
    assert times.computing == pytest.approx(6e-3)
    assert run.moved("read") == 4 * 7 and run.spent("read") == 0

    page = report(tmp_path, trace).read_text()
    for text in (
        "update's worker",
        "wasted early update of h.3",
        "waits for the update of h.0: 3 ms",
        "36% is hidden",
        "100% of that is thrown away",
        "Clipping rules out an early update in 3 of 3 steps",
    ):
        assert text in page


def test_a_peers_wait_for_its_update_hides_nothing(tmp_path):
    trace = invent(
        units=1, steps=2, extra=lambda step, rank, work: 4000 * (rank and work == "outside")
    )
    start = min(e["ts"] + e["dur"] for e in trace["traceEvents"] if e.get("name") == "step")
    span = {"ph": "X", "name": "h.0", "ts": start, "dur": 4000}
    trace["traceEvents"] += [span | {"cat": "overlapped", "pid": rank} for rank in (0, 1)]
    trace["traceEvents"] += [span | {"cat": "wait", "pid": 1, "args": {"cause": "update"}}]
    times = update_times(run_of(tmp_path, trace))
    assert times.busy == pytest.approx(4e-3, rel=0.01) and times.share_hidden < 0.01


@pytest.mark.parametrize(
    ("zero", "top", "job", "advised", "not_advised"),
    [
        ({}, {}, {}, {SPARES: 120_000_000, "offload_optimizer.ratio": 0.5}, ["gradient_clipping"]),
        ({}, ROOMY, {"early": "kept"}, {"gradient_accumulation_steps": 2}, [SPARES]),
        ({}, {}, {"obstacle": "clipping"}, {"gradient_clipping": 0, SPARES: 120_000_000}, []),
        ({}, {"zeroimpl": {"overlap": {"threads": 1}}}, {}, {"zeroimpl.overlap.threads": None}, []),
        ({}, {}, {"obstacle": "weighted loss"}, {}, [SPARES, "gradient_clipping"]),
        (
            NVME,
            {},
            {"obstacle": "clipping", "reads": 2000, "device": "cpu"},
            {"gradient_clipping": 0, "offload_optimizer.pipeline_read": True},
            [SPARES, "offload_optimizer.ratio"],
        ),
        (NVME, {}, {}, {}, ["offload_optimizer.pipeline_read", "offload_optimizer.device"]),
        (
            {},
            {"zeroimpl": {"broadcast_buffers": True}},
            {"script_waits": True},
            {"zeroimpl.broadcast_buffers": False},
            [],
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_advice_fits_what_keeps_the_update_in_the_way(
    tmp_path, zero, top, job, advised, not_advised
):
    run = run_of(tmp_path, invent_overlapped(zero, top, **job))
    (finding,) = advise(run)
    changes = changes_of(finding.remedies)
    assert finding.topic == "overlapped" and changes.get(SPARES, 10**9) >= 4 * 14 * NUMEL
    assert advised.items() <= changes.items() and not changes.keys() & not_advised
    assert any("cores" in one.text for one in finding.remedies) == (run.trace.device == "cuda")
    for remedy in finding.remedies:
        assert 0 < remedy.seconds <= finding.seconds * (1 + 1e-9)
        offload = dict(zero.get("offload_optimizer", {"device": "cpu"}))
        config = {"zero_optimization": {"stage": 2, "offload_optimizer": offload}}
        load_config(applied(config, remedy.changes))


def test_one_step_lasts_until_its_update_ends_and_asks_for_more(tmp_path):
    run = run_of(tmp_path, invent_overlapped(steps=1))
    assert run.spent("overlapped") == pytest.approx(12e-3) and update_times(run).hidden < 1e-9
    (finding,) = advise(run)
    assert [one.text[:15] for one in finding.remedies] == ["Trace two steps"]


@pytest.mark.parametrize("update", [False, None, "released"])
def test_only_an_overlap_that_was_turned_off_is_offered(tmp_path, update):
    trace = invent(NVME, link={"read": 900})
    own = trace["zeroimpl"]["config"]["zeroimpl"]
    own["overlap"]["update"] = update
    if update == "released":  # whose traces have neither that block nor the key on GPUDirect
        del own["overlap"], trace["zeroimpl"]["config"]["aio"]["use_gds"]
    (finding,) = advise(run_of(tmp_path, trace))
    assert ("zeroimpl.overlap.update" in changes_of(finding.remedies)) == (update is False)
    assert any("tune-nvme" in one.text for one in finding.remedies)

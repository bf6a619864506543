"""`zeroimpl report` on invented traces: bad input, the pictures, and the attribution of time."""

import gzip
import json
import re
import subprocess
import sys
from functools import reduce
from xml.etree import ElementTree

import matplotlib
import pytest
from report_traces import invent, report, run_of

from zeroimpl.cli import main
from zeroimpl.tools.report.steps import HELD, WORK
from zeroimpl.tools.report.tables import longest_stalls

SVG = "{http://www.w3.org/2000/svg}"
GOOD = json.dumps(invent(units=2, steps=1))


def edited(*path, to):
    trace = json.loads(GOOD)
    reduce(lambda inner, key: inner[key], path[:-1], trace)[path[-1]] = to
    return json.dumps(trace).encode()


def refusal(capsys, *arguments):
    assert main(["report", *map(str, arguments)]) == 1
    out, error = capsys.readouterr()
    assert not out and error.startswith("zeroimpl report: ") and error.count("\n") == 1
    return error


BAD = {
    "is empty. Record one": b" \n",
    "is not JSON, so it is not a trace. Record one": b"\x80\x04 a pickle",
    "is not JSON": b"[" * 100_000,
    "has no traceEvents. Record one": b'{"zero_optimization": {"stage": 3}}',
    "has no traceEvents": b"[1, 2]",
    "such as torch.profiler, so open it in Perfetto": b'{"schemaVersion": 1, "traceEvents": []}',
    "Unpack it with gunzip": gzip.compress(GOOD.encode()),
    "is cut short": GOOD.encode()[:-500],
    "version 2, and this zeroimpl reads up to 1. Upgrade": edited("zeroimpl", "version", to=2),
    "no valid version": edited("zeroimpl", to=[]),
    "zeroimpl.nodes: Input should be a valid list": edited("zeroimpl", "nodes", to="2"),
    "units.1.shard_numel": edited("zeroimpl", "units", 1, "shard_numel", to=0),
    "do not divide its 2 ranks": edited("zeroimpl", "shard_groups", to=[[0, 5]]),
    "zero_optimization.stage": edited("zeroimpl", "config", "zero_optimization", "stage", to=7),
    "traceEvents is not a list": edited("traceEvents", to={}),
    "traceEvents.3: ": edited("traceEvents", 3, to=None),
    "traceEvents.0.ts": edited("traceEvents", 0, "ts", to=float("nan")),
    "traceEvents.0.dur": edited("traceEvents", 0, "dur", to=-1),
    "traceEvents.0.name": edited("traceEvents", 0, "name", to=["a"]),
    "traceEvents.0.pid is none of its 2 ranks": edited("traceEvents", 0, "pid", to=2),
    "has no pass and no step. Run the model inside": edited("traceEvents", to=[]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_trace_is_refused_in_one_line(tmp_path, capsys, message):
    (path := tmp_path / "trace.json").write_bytes(BAD[message])
    error = refusal(capsys, path)
    assert message in error and "trace.json" in error
    assert list(tmp_path.iterdir()) == [path]


def test_only_an_earlier_report_is_replaced(tmp_path, capsys):
    trace, mine, link = (tmp_path / name for name in ("a.json", "mine.html", "link.html"))
    trace.write_text(GOOD)
    mine.write_text("my own page")
    link.symlink_to(trace)
    for output, message in {
        trace: "is the trace itself",
        link: "is the trace itself",
        mine: "is not a report",
        tmp_path: "is a directory",
        tmp_path / "a.svg": "does not end in .html",
        mine / "a.html": "Cannot write",
    }.items():
        assert message in refusal(capsys, trace, "-o", output)
    assert "Cannot read" in refusal(capsys, trace, tmp_path / "missing.json")
    assert (trace.read_text(), mine.read_text()) == (GOOD, "my own page")
    for _ in range(2):
        assert main(["report", str(trace)]) == 0
        assert capsys.readouterr().out == f"{tmp_path / 'a.html'}\n"
    assert len(list(tmp_path.iterdir())) == 4


def test_a_report_needs_no_torch(tmp_path):
    (trace := tmp_path / "a.json").write_text(GOOD, encoding="utf-8-sig")
    script = "import sys; from zeroimpl.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "report", trace], check=True)
    assert "Longest stalls" in (tmp_path / "a.html").read_text()


def test_other_commands_do_not_import_matplotlib():
    script = "import sys, zeroimpl.cli.report; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_what_a_later_release_may_add_is_named_and_passed_over(tmp_path):
    trace = invent()
    trace["zeroimpl"]["config"]["zero_optimization"] |= {"new_key": 1}
    trace["traceEvents"] += [{"ph": "i"}, trace["traceEvents"][0] | {"cat": "new"}]
    page = report(tmp_path, trace).read_text()
    assert "zero_optimization.new_key" in page and 'leaves out: <bdi class="name">new<' in page


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("which", ["slices", "timeline", "memory"])
def test_a_picture_is_small_and_its_names_are_text(tmp_path, which):
    name = "<b>&\"'$^$層\x00\ud800"
    hostile = json.loads(GOOD.replace('"h.0"', json.dumps(name)))
    path = report(tmp_path, hostile, invent(units=2), options=["--picture", which], name="a.svg")
    root = ElementTree.parse(path).getroot()
    texts = ["".join(text.itertext()) for text in root.iter(f"{SVG}text")]
    assert path.stat().st_size < 40_000 and root.find(f"{SVG}rect").get("fill") == "#fff"
    assert [text[:6] for text in texts if ".json" in text] == ["a.json", "b.json"]
    assert ("<b>&\"'$^$層\\x00\\ud800" in texts) == (which != "memory")


def test_a_bar_that_is_alone_in_its_row_is_drawn_with_its_tooltip(tmp_path):
    picture = report(tmp_path, invent(units=1), options=["--picture", "slices"], name="a.svg")
    tips = [tip.text for tip in ElementTree.parse(picture).iterfind(f".//{SVG}path/{SVG}title")]
    assert sum(tip.startswith("h.0") for tip in tips) == 1


def test_the_users_matplotlib_settings_change_nothing(tmp_path):
    options = {"options": ["--picture", "memory"], "name": "a.svg"}
    plain = report(tmp_path, invent(), **options).read_text()
    with matplotlib.rc_context({"text.usetex": True, "axes.grid": True}):
        assert report(tmp_path, invent(), **options).read_text() == plain
        assert matplotlib.rcParams["text.usetex"]


def test_an_on_demand_gather_outside_a_pass_counts_as_forward(tmp_path):
    trace, name = invent(units=2, steps=1), "on_demand"
    expected = run_of(tmp_path, trace).spent("forward")
    for event in trace["traceEvents"]:
        if (event.get("cat"), event["name"]) == ("phase", "forward"):
            event["name"] = name
    assert run_of(tmp_path, trace).spent("forward") == expected
    assert (
        name in report(tmp_path, trace, options=["--picture", "timeline"], name="a.svg").read_text()
    )


def test_a_large_job_makes_a_small_page(tmp_path):
    slow = invent(ranks=64, units=20, steps=1, extra=lambda _, rank, work: 500 * (rank == 37))
    page = report(tmp_path, slow).read_text()
    assert len(page) < 500_000 and "Rank 37 is slower" in page
    assert '<option value="37">rank 37' in page


def test_a_long_step_is_drawn_in_few_marks_that_keep_its_peak(tmp_path):
    trace = invent(ranks=1, units=100, steps=1, accumulation=4)
    samples = [event for event in trace["traceEvents"] if event["ph"] == "C"]
    samples[333]["args"] = {"activations": 10**11}
    picture = report(tmp_path, trace, options=["--picture", "memory"], name="a.svg")
    root = ElementTree.parse(picture).getroot()
    (area,) = (p for p in root.iter(f"{SVG}path") if "activations" in p.get("class"))
    heights = [float(y) for y in re.findall(r" ([\d.]+)", area.get("d"))]
    ticks = {text.text: float(text.get("y")) for text in root.iter(f"{SVG}text")}
    assert max(heights) - min(heights) == pytest.approx(ticks["0 B"] - ticks["100 GB"], abs=2)
    picture = report(tmp_path, trace, options=["--picture", "timeline"], name="a.svg")
    assert picture.stat().st_size < 80_000 and "short events" in picture.read_text()


def test_each_interval_is_counted_once(tmp_path):
    run = run_of(tmp_path, invent({"overlap_comm": False}, link={"gather": 300}, accumulation=2))
    assert run.spent(*WORK, *HELD) == pytest.approx(run.seconds)
    assert [run.spent("forward"), run.spent("backward")] == pytest.approx([2 * 6 * 1000e-6] * 2)
    assert run.spent("gather") == pytest.approx(2 * 12 * 300e-6)
    assert run.spent("late") == 0 and run.count("gather") == 24 and len(run.steps) == 2


def test_the_longest_stall_names_its_cause_once(tmp_path):
    def extra(step, rank, work):
        return 9000 * ((step, rank, work) == (1, 2, "outside"))

    first, second, *_ = longest_stalls(
        run_of(tmp_path, invent(ranks=4, link={"reduce": 700}, extra=extra))
    )
    assert (first.step, first.what, first.why) == (2, "a vote", "rank 2 came 9 ms later")
    assert (second.what, second.seconds) == ("the reduction of h.0", pytest.approx(699e-6))


def test_a_gather_waits_only_for_its_own_shard_group(tmp_path):
    trace = invent({"mics_shard_size": 2, "overlap_comm": False}, ranks=4, link={"gather": 300})
    for event in trace["traceEvents"]:
        event["ts"] += 100 * (event["pid"] == 3)
    stalls = (i.stall for s in run_of(tmp_path, trace).rank_steps for i in s.intervals if i.stall)
    blamed = {(s.rank, s.last_rank) for s in stalls if s.event.cause == "gather"}
    assert {rank for rank, last in blamed if last == 3} == {2}

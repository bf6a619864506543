"""`make gpu` on cases that fail, hang and run out of time, and its plan for each machine."""

import json
import re
import shlex
import sys
import time

import pytest
from paths import ROOT

from benchmarks.gpu import suite as gpu_suite
from benchmarks.gpu.plan import PROBE, Case, Wave, waves, worlds
from benchmarks.gpu.results import Result, summary
from benchmarks.harness.notes import Note
from benchmarks.training import race
from benchmarks.training.gpu_races import BARS

pytestmark = pytest.mark.slow

PRELUDE = """
import os, subprocess, sys, time
from benchmarks.harness.notes import Note, record, recorded
os.chdir(sys.argv[1])
with open("started", "a") as file:
    print(sys.argv[2], file=file)
"""
LEAVES_AN_ORPHAN = """
orphan = subprocess.Popen(["sleep", "600"], start_new_session=True)
open("orphan", "w").write(str(orphan.pid))
"""
SEES_NO_ORPHAN = """
import psutil
pid = int(open("orphan").read())
assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
"""
HANGS_IN_ITS_SECOND_TEST = """
def the_place_of_the_hang():
    time.sleep(600)
if "first" not in recorded():
    record("first", Note("passed"))
    with open(os.path.join(os.environ["TMPDIR"], "0.log"), "w") as file:
        print("a rank has come to step", 1 + 1, file=file)
    the_place_of_the_hang()
record("second", Note("passed"))
"""
SECONDS_OF_A_HANG = 3


class Rehearsal:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys

    def case(self, name, code="", **options):
        words = [sys.executable, "-c", PRELUDE + code, str(self.folder), name]
        return Case(name, shlex.join(words), **options)

    def run(self, plan, *arguments):
        """The exit status, the output, and the cases that were started."""
        (started := self.folder / "started").write_text("")
        arguments = ["--device", "simulated", "--results", self.folder / "results", *arguments]
        status = gpu_suite.main(list(map(str, arguments)), lambda *machine: plan)
        return status, self._capsys.readouterr().out, started.read_text().split()


@pytest.fixture
def suite(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gpu_suite, "_SLOWER_WITHOUT_A_CARD", 1)
    return Rehearsal(tmp_path, capsys)


def test_failures_spare_the_other_cases_and_alone_run_again(suite):
    failing = "record('test_b', Note('failed', 'Traceback\\nValueError: off by 3')); sys.exit(1)"
    cases = [
        suite.case("simulated1/crashes", "raise KeyError('the cause')"),
        suite.case("simulated1/tests", f"record('test_a', Note('passed')); {failing}"),
        suite.case("silent", expect="over nccl"),
        Case("missing", "no-such-program"),
        suite.case("simulated2/fine", "print('over nccl')", expect="over nccl"),
    ]
    status, output, _ = suite.run([Wave(cases, 60, at_once=1)])
    progress, _, report = output.partition("Summary for")
    assert status == 1 and progress.index("the cause") < progress.index("off by 3")
    assert re.findall(r"(?m)^(passed|failed) ", report) == ["failed"] * 4 + ["passed"]
    assert "simulated1/tests test_b: ValueError: off by 3" in report
    assert "on one rank: MISSES" in report and "on 2 NCCL ranks: meets" in report
    assert report in (suite.folder / "results" / "summary.txt").read_text()

    carried = (suite.folder / "results" / "state.json").rename(suite.folder / "carried.json")
    mended = suite.case("simulated1/tests", "assert list(recorded()) == ['test_a']")
    plan = [Wave([cases[0], mended, cases[-1]], 60)]
    status, output, started = suite.run(plan, "--resume", carried, "--only", "tests", "fine")
    assert started == ["simulated1/tests"] and re.search(r"(?m)^passed +simulated1/tests", output)
    assert status == 1 and re.search(r"not run +simulated1/crashes .* failed in an earlier", output)


def test_a_hang_is_stopped_with_its_stack_and_goes_on_in_a_later_wave(suite):
    hangs = suite.case("hangs", LEAVES_AN_ORPHAN + HANGS_IN_ITS_SECOND_TEST)
    alone = suite.case("alone", SEES_NO_ORPHAN)
    plan = [Wave([hangs], SECONDS_OF_A_HANG), Wave([alone], 60), Wave([hangs, alone], 60)]
    status, output, started = suite.run(plan)
    assert status == 0 and started == ["hangs", "alone", "hangs"]
    assert "unfinished: hangs" in output and re.search(r"(?m)^passed +hangs .* 2 passed", output)
    log = (suite.folder / "results" / "output.log").read_text()
    assert "in the_place_of_the_hang" in log and "a rank has come to step 2" in log


def test_the_deadline_ends_the_run_and_a_second_run_does_the_rest(suite):
    plan = [
        Wave([suite.case("long")], 600, least_seconds=60),
        Wave([suite.case("hangs", HANGS_IN_ITS_SECOND_TEST)], 600, least_seconds=0),
        Wave([suite.case("late")], 600, least_seconds=1),
    ]
    status, output, started = suite.run(plan, "--deadline", time.time() + SECONDS_OF_A_HANG)
    assert status == 1 and started == ["hangs"]
    assert re.findall(r"(?m)^(not run|unfinished) ", output) == ["not run", "unfinished", "not run"]
    state = re.search(r"make gpu RESUME=(\S+)", output)[1]
    status, output, started = suite.run(plan, "--resume", state)
    assert status == 0 and started == ["long", "hangs", "late"] and "RESUME" not in output


@pytest.mark.parametrize(
    ("state", "arguments", "message"),
    [
        ("{", [], "is not the state.json"),
        (json.dumps({"device": "cuda", "cases": {}}), [], "comes from the device cuda"),
        ("", ["--only", "dmeo"], "no case has 'dmeo'"),
    ],
)
def test_bad_arguments_start_nothing(suite, capsys, state, arguments, message):
    (path := suite.folder / "state.json").write_text(state)
    with pytest.raises(SystemExit):
        suite.run([Wave([suite.case("demo")], 60)], "--resume", path, *arguments)
    assert message in capsys.readouterr().err and not (suite.folder / "started").read_text()


@pytest.mark.parametrize(
    ("gpus", "nccl_works", "several"), [(1, True, "nccl2"), (1, False, "gloo2"), (4, True, "nccl4")]
)
def test_the_plan_runs_every_file_in_both_worlds_and_benchmarks_alone(gpus, nccl_works, several):
    plan = list(waves("cuda", gpus, lambda: nccl_works))
    commands = {case.name: case.command for wave in plan for case in wave.cases}
    for world in ("nccl1", several):
        ours = " ".join(command for name, command in commands.items() if name.startswith(world))
        files = [path.name for path in (ROOT / "tests/gpu").glob("test_*.py")]
        assert files and all(file in ours for file in files)
        assert f"RANKS={world[-1]} " in ours and f"--backend {world[:4]}" in ours
    assert ("share_gpus" in " ".join(commands.values())) == (several == "nccl2")
    timed = [wave for wave in plan if any("--seconds" in case.command for case in wave.cases)]
    assert timed and all(len(wave.cases) == 1 for wave in timed)


@pytest.mark.parametrize("gpus", [1, 4])
def test_the_race_takes_the_options_of_every_benchmark_in_the_plan(gpus):
    """A rehearsal runs only some of them, and a card gives no second chance."""
    cases = [case for wave in waves("cuda", gpus, lambda: True) for case in wave.cases]
    benchmarks = [shlex.split(case.command) for case in cases if case.name.startswith("bench/")]
    assert benchmarks
    for _, *words in benchmarks:
        assert words[:3] == ["-m", "benchmarks", "race"]
        race.settle_options(args := race.make_parser().parse_args(words[3:]))
        _, entries = race.plan(args, gpus)
        assert {str(entry) for entry in entries} == set(args.only) - {"kernel"}


def test_the_summary_names_a_fallback_to_gloo_and_takes_the_fastest_rival():
    def ratio(value, card):
        return Result("passed", 1, card, notes={BARS[0].title: Note("measured", f"{value}", value)})

    results = {
        PROBE: Result("passed", notes={PROBE: Note("measured", "it falls back\nbecause", 0)}),
        "gloo2/demo": Result("passed"),
        "bench/one": ratio(1.3, "H100"),
        "bench/other": ratio(0.9, "H200"),
    }
    text = summary(results, "H100", worlds("cuda", 1, nccl_works=False))
    assert "it falls back" in text and "on 2 NCCL ranks: not shown" in text
    assert f"{BARS[0].title}: 0.9, on H200" in text and f"{BARS[2].title}: not measured" in text

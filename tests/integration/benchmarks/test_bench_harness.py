"""The benchmarks' one command, and their harness: launching, summaries and plots."""

import json
import subprocess
import sys

import pytest
from paths import ROOT

from benchmarks.__main__ import SUBJECTS, main
from benchmarks.harness import plots
from benchmarks.harness.launch import Job, RunFailed, run_ranks
from benchmarks.harness.results import Run, Summary

PAGE = ROOT / "docs/reference/benchmarks.md"


def test_the_command_lists_its_subjects():
    listed = subprocess.check_output([sys.executable, "-m", "benchmarks"], cwd=ROOT, text=True)
    assert set(SUBJECTS) <= set(listed.split())


def test_an_unknown_subject_is_refused(capsys):
    assert main(["rcae"]) == 2
    assert "no subject 'rcae'" in capsys.readouterr().err


@pytest.mark.parametrize("subject", SUBJECTS)
def test_each_subject_imports_and_has_help(subject, capsys):
    with pytest.raises(SystemExit) as ending:
        main([subject, "--help"])
    assert ending.value.code == 0 and f"python -m benchmarks {subject} " in capsys.readouterr().out


def test_a_run_past_its_timeout_is_stopped():
    with pytest.raises(RunFailed, match="raise --timeout"):
        run_ranks(Job("time:sleep", [600]), timeout=0)


def test_summary_leaves_out_warmup_and_takes_the_largest_rank():
    ranks = [
        {"seconds": [90, 1, 3], "losses": [9, 8, 6], "peak_bytes": 7, "setup_peak_bytes": 1},
        {"seconds": [90, 1, 3], "losses": [9, 8, 4], "peak_bytes": 9, "setup_peak_bytes": 1},
    ]
    summary = Summary.of([Run.from_ranks(ranks, warmup=1)])
    assert (summary.median_seconds, summary.peak_bytes, summary.final_loss) == (2, 9, 5)


def test_each_plotted_table_of_the_page_has_figures():
    tables = list(plots.plotted_tables(page := PAGE.read_text()))
    assert len(tables) == page.count("images/table-") > 0
    assert all(columns for _, _, columns in tables)


def test_plots_refuses_a_file_that_holds_no_results(tmp_path, capsys):
    (path := tmp_path / "other.json").write_text(json.dumps({"kind": "other"}))
    with pytest.raises(SystemExit):
        plots.main([str(path), "--out", str(tmp_path)])
    assert "cannot plot" in capsys.readouterr().err

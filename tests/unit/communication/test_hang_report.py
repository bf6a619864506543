"""The text of a hang report."""

import pytest

from zeroimpl.distributed.hangs.report import name_ranks, report
from zeroimpl.distributed.hangs.status import RankState, Status


@pytest.mark.parametrize("state", RankState)
def test_every_state_has_a_line_and_a_remedy(state):
    headline, line, remedy = report("Headline.", {Status(state, "x", "a.py:1"): [3]}).splitlines()
    assert headline == "Headline." and line.startswith("  rank 3 ") and remedy


def test_a_report_stays_short_at_thousands_of_ranks():
    statuses = {
        Status(RankState.WAITING, f"gathering w{i}"): list(range(i, 4000, 50)) for i in range(50)
    }
    statuses[Status(RankState.SILENT)] = [4000]
    lines = report("Headline.", statuses).splitlines()
    assert lines[1] == "  rank 4000 does not answer"
    assert len(lines) <= 11
    assert max(map(len, lines)) < 200


def test_ranks_are_named_in_spans():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([5, 0, 1, 2, 7, 8]) == "ranks 0-2, 5, 7-8"
    assert name_ranks(range(0, 20, 2)) == "ranks 0, 2, 4, 6, 8, 10 and 4 more"

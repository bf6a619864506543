"""The plots of the benchmarks' page show the figures of its tables."""

import re

from paths import ROOT

from benchmarks.plots import plotted_tables

DOCS = ROOT / "docs"


def test_each_plot_of_a_table_has_its_current_figures():
    page = (DOCS / "reference/benchmarks.md").read_text()
    tables = list(plotted_tables(page))
    assert len(tables) == page.count("images/table-") > 0
    for stem, titles, columns in tables:
        texts = re.findall(r">([^<]+)</text>", (DOCS / "images" / f"{stem}.svg").read_text())
        figures = [f"{value:,g}" for values in columns.values() for value in values]
        assert figures and sorted(texts) == sorted([*titles, *columns, *figures]), (
            "run `python -m benchmarks.plots docs/reference/benchmarks.md`"
        )

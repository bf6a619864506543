"""The page as Chromium renders it, from traces of real ranks. No page may log or fetch anything."""

import os
import shutil
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import pytest
from report_job import NAMES, record
from report_traces import report

from benchmarks.tools.screenshot import chromium

HOSTILE = [
    "</script><img src=x onerror=alert(1)>",
    "\"'></title></svg><script>alert(2)</script>",
    "層  $^$ слой &amp; {{ 7 * 7 }} `a`",
    "]]><!-- <style>*{display:none}",
]
FILE = "<img src=x onerror=alert(3)>'\"名.json"
BOXES = "all => all.map(one => one.getBoundingClientRect().toJSON())"


class Job(NamedTuple):
    trace: object
    counts: list
    page: object = None


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the package chromium")
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def swapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swapped")
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}}
    counts = record(folder / FILE, {"zero_optimization": zero}, names=HOSTILE, steps=3)
    return Job(folder / FILE, counts, report(folder, folder / FILE))


@pytest.fixture(scope="module")
def page(browser, swapped):
    with opened(browser, swapped.page) as shown:
        yield shown


@contextmanager
def opened(browser, path, **options):
    with browser.new_context(viewport={"width": 1100, "height": 800}, **options) as context:
        page, noise = context.new_page(), []
        page.set_default_timeout(60_000)
        for kind in ("console", "pageerror", "request"):
            page.on(kind, lambda event: noise.append(getattr(event, "url", event)))
        page.on("dialog", lambda dialog: (noise.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        yield page
        assert noise == [path.as_uri()]


def boxes(page, selector):
    return [
        box for box in page.eval_on_selector_all(selector, BOXES) if box["height"] or box["width"]
    ]


def figures(page):
    read = "row => [row.dataset.figure, [...row.querySelectorAll('data')].map(d => +d.value)]"
    return dict(page.eval_on_selector_all("tr[data-figure]", f"rows => rows.map({read})"))


def test_every_chart_is_drawn(page):
    for selector, least in {
        "#timeline .forward": 2 * len(HOSTILE),
        "#timeline .backward": 2 * len(HOSTILE),
        "#timeline .pale.gather": 2 * 7,
        "#timeline .pale.reduce": 2 * 3,
        "#timeline .pale.read": 2,
        "#timeline .pale.write": 2,
        "#memory path.m-weights, #memory path.m-gathered": 2,
        "#slices .segments": 2 * 3,
        "#time .plot .forward": 2,
        "#stalls tbody tr": 8,
        "#advice article": 1,
    }.items():
        assert sum(box["width"] > 0 for box in boxes(page, selector)) >= least, selector
    fills = "all => all.map(one => getComputedStyle(one).fill)"
    assert "rgb(0, 0, 0)" not in page.eval_on_selector_all(".bar, .area", fills)


def test_the_figures_are_the_engines(page, swapped):
    shown = figures(page)
    on_disk = {"gradients", "optimizer"}
    assert not on_disk & shown.keys()
    for key in swapped.counts[0].keys() - on_disk:
        assert shown[key] == [fmean(counts[key] for counts in swapped.counts)], key
    sent = swapped.counts[0]["gather-bytes"] + swapped.counts[0]["reduce-bytes"]
    assert page.inner_text("[data-figure=sent] data") == f"{sent / 1000:.3g} kB"


def test_each_rank_owns_its_half_of_each_unit(page):
    plot = boxes(page, "#slices .plot")[0]
    page.locator("#slices .plot").first.scroll_into_view_if_needed()
    owned = """(paths, [x, width]) => paths.map(path => [0, 1, 2, 3, 4, 5, 6, 7].map(eighth =>
        +(path === document.elementFromPoint(
            x + (eighth + 0.5) * width / 8, path.getBoundingClientRect().y))).join(""))"""
    found = page.eval_on_selector_all("#slices .segments", owned, [plot["x"], plot["width"]])
    assert found == ["10101010", "01010101"] * 3


def test_names_stay_text(page):
    assert page.inner_text("h1") == FILE and FILE in page.title()
    assert [page.locator(tag).count() for tag in ("img", "script", "style")] == [0, 1, 1]
    page.click(".units > summary")
    cells = page.locator(".units td > .name")
    assert cells.all_inner_texts() == HOSTILE
    cells.first.select_text()
    assert page.evaluate("getSelection().toString()") == HOSTILE[0]
    assert all(page.evaluate("name => find(name, true, false, true)", name) for name in HOSTILE)
    page.locator("#slices .plot .phase").nth(1).hover()
    assert page.inner_text("#tip").startswith(HOSTILE[1])


def test_the_policy_stops_a_script_that_got_in(browser, swapped, tmp_path):
    planted = swapped.page.read_text().replace("<main>", "<script>window.ran = 1</script><main>")
    (path := tmp_path / "planted.html").write_text(planted)
    with browser.new_page() as page:
        page.goto(path.as_uri())
        assert page.evaluate("window.ran") is None and page.is_visible("#zoom-in")


def test_choosing_and_zooming(page):
    for step, rank in (("2", "1"), ("3", "0")):  # no update overlaps with the first
        page.select_option("#step", step)
        page.select_option("#rank", rank)
        assert len(boxes(page, ".zooms .plot")) == 2
        assert page.is_visible(f"#timeline [data-step='{step}'] .plot")
        assert page.is_visible(f"#memory [data-step='{step}'] [data-rank='{rank}'] .plot")

    width, ticks = boxes(page, ".zooms .plot")[0]["width"], len(boxes(page, "#timeline .tick"))
    page.dblclick("#zoom-in")
    timeline, memory = boxes(page, ".zooms .plot")
    assert timeline["width"] == memory["width"] == 4 * width and timeline["x"] == memory["x"] < 0
    assert len(boxes(page, "#timeline .zoom-ticks text")) > ticks

    page.click("#zoom-fit")
    assert boxes(page, ".zooms .plot")[0]["width"] == width

    page.locator("#stalls a").last.click()
    (spot,), (window,) = boxes(page, ".spot"), boxes(page, "#timeline .scroller")
    assert window["left"] - 2 <= spot["left"] < spot["right"] <= window["right"] + 2
    assert spot["top"] > 0 and spot["width"] > window["width"] / 6


def test_a_dark_phone(page):
    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    overflow, dark = page.evaluate(f"[document.documentElement.scrollWidth, {colour}]")
    page.set_viewport_size({"width": 1100, "height": 800})
    assert overflow == 360 and dark != light


def test_two_runs_share_their_scales_without_a_script(browser, swapped, tmp_path):
    config = {"zero_optimization": {"stage": 1}}
    other = Job(path := tmp_path / "stage1.json", record(path, config, names=NAMES))
    both = report(tmp_path, swapped.trace, other.trace)
    with opened(browser, both, java_script_enabled=False) as page:
        assert page.locator("#differences td:first-child").all_inner_texts() == [
            "zero_optimization.stage",
            "zero_optimization.offload_optimizer.device",
            "zero_optimization.offload_optimizer.nvme_path",
        ]
        shown = figures(page)
        for key in ("gather-bytes", "gather-count", "weights", "disk"):
            assert shown[key] == [swapped.counts[0][key], other.counts[0][key]]
        for key in ("gradients", "optimizer"):
            assert shown[key] == [0, other.counts[0][key]]
        assert page.inner_text("[data-figure=weights] td:last-child").endswith("(+100%)")
        assert page.inner_text("[data-figure=reduce-bytes] td:last-child") == "the same"

        first, second = (box["height"] for box in boxes(page, "#memory path.m-weights"))
        assert second == pytest.approx(2 * first, abs=0.5)
        ticks = [
            plot.locator(".tick").all_text_contents() for plot in page.locator(".zooms .plot").all()
        ]
        assert len(ticks) == 4 and all(one == ticks[0] != [] for one in ticks)
        assert len(boxes(page, "#timeline .forward")) >= 16 and not page.is_visible("#zoom-in")

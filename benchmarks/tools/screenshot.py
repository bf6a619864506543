"""Make docs/images/report.png: a screenshot of the report on a real run. It needs Chromium."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import zeroimpl
from benchmarks.harness import command
from benchmarks.harness.launch import ROOT
from zeroimpl import cli
from zeroimpl.testing import run

PICTURE = ROOT / "docs" / "images" / "report.png"
MAX_BYTES = 150_000
WIDTH = 1040
VOCABULARY = 4001

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@contextmanager
def chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        with playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
            yield browser


def train(trace: Path) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = GPT2Config(
        n_layer=6, n_embd=384, n_head=6, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0
    )
    config = {
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3},
        "zeroimpl": {"trace": {"path": str(trace), "skip_steps": 3, "steps": 5}},
    }
    engine = zeroimpl.ZeroEngine(GPT2LMHeadModel(shape), config)
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(8):
        tokens = torch.randint(VOCABULARY, (1, 128), device=engine.device)
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()


def screenshot(page_file: Path) -> bytes:
    """Return a PNG from the top of the page to the legend of its memory chart."""
    with chromium() as browser:
        page = browser.new_page(
            viewport={"width": WIDTH, "height": 1200}, device_scale_factor=1.125
        )
        page.goto(page_file.as_uri())
        legend = page.locator("#memory .legend").bounding_box()
        height = legend["y"] + legend["height"] + 12
        return page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


def main(argv: list[str] | None = None) -> None:
    parser = command.parser("screenshot", __doc__)
    parser.add_argument("--output", type=Path, default=PICTURE)
    output = parser.parse_args(argv).output
    if not shutil.which("chromium"):
        raise SystemExit("chromium is not on PATH. Install it, as with apt-get install chromium.")
    with tempfile.TemporaryDirectory() as folder:
        run(train, 2, trace := Path(folder, "gpt2-stage3.json"), timeout=600)
        if cli.main(["report", str(trace)]):
            raise SystemExit(1)
        png = screenshot(trace.with_suffix(".html"))
    if len(png) > MAX_BYTES:
        raise SystemExit(f"The picture has {len(png):,} bytes, and may have {MAX_BYTES:,}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(png)
    print(f"{output}: {len(png):,} bytes")

"""Running the blocks of one page in order, in a scratch folder."""

import contextlib
import dataclasses
import functools
import io
import json
import shutil

import pytest
import ranks
import yaml

from pages import script
from pages.markdown import ROOT, PageError, blocks, name_of
from zeroimpl import cli
from zeroimpl.testing import Ranks

DISK = "/mnt/nvme"


def run_page(page, support, folder, shell):
    found = blocks(page)
    for key in support.named_blocks():
        if (count := sum(key in block.text for block in found)) != 1:
            raise PageError(f"{name_of(page)}: support.py names {key!r}, which {count} blocks have")
    (disk := folder / "nvme").mkdir()
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name, text in support.files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    found = [dataclasses.replace(one, text=one.text.replace(DISK, str(disk))) for one in found]
    with contextlib.ExitStack() as stack:
        run = _PageRun(found, support, folder, shell, stack)
        for block in found:
            run.check_block(block)


class _PageRun:
    """What carries over from block to block: the folder, the ranks, and the last output."""

    def __init__(self, found, support, folder, shell, stack):
        self.blocks, self.support, self.folder, self.shell = found, support, folder, shell
        self.stack, self.on_ranks, self.output = stack, None, ""

    def check_block(self, block):
        name = block.file_name or _entry(self.support.saved_as, block)
        check = _entry(self.support.checks, block)
        if name:
            (self.folder / name).write_text(block.text, encoding="utf-8")
        try:
            if block.language in ("sh", "console") and not name:
                self.output = self.shell.run(block, self.folder)
            elif block.language == "python" and not name:
                self.output = self._execute(block)
            elif block.language in ("json", "yaml"):
                (json.loads if block.language == "json" else yaml.safe_load)(block.text)
                if not check:
                    self._check_config(block)
            elif block.language == "python excerpt":
                _find_excerpt(block)
            elif block.language != "text":
                self._require_a_use(block, name)
            if check:
                check(block.text, self.output)
        except PageError:
            raise
        except (Exception, pytest.fail.Exception) as error:
            raise block.error(str(error)) from None

    def _execute(self, block):
        if self.on_ranks is None:
            self.on_ranks = self._start_ranks()
            self.on_ranks(script.begin)
        around = _entry(self.support.around, block)
        return self.on_ranks(script.execute, block=block, folder=self.folder, around=around)[0]

    def _start_ranks(self):
        count = self.support.ranks
        if not self.support.own_processes:
            return functools.partial(ranks.run, count)
        own = self.stack.enter_context(Ranks())
        return lambda body, **arguments: own.run(functools.partial(body, **arguments), count)

    def _check_config(self, block):
        (file := self.folder / f"line{block.line}.{block.language}").write_text(block.text)
        count = _entry(self.support.ranks_of_config, block)
        flags = ["--ranks", str(count)] if count else []
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()) as complaints,
        ):
            status = cli.main(["config", "check", str(file), *flags])
        if status or complaints.getvalue():
            raise block.error(complaints.getvalue())

    def _require_a_use(self, block, name):
        later = self.blocks[self.blocks.index(block) + 1 :]
        uses = (name, f"import {name.removesuffix('.py')}", f"from {name.removesuffix('.py')} ")
        if not any(use in one.text for use in uses for one in later if one.language != "text"):
            raise block.error(f"no later block uses {name}, so it would never run")


def _find_excerpt(block):
    def bare(text):
        return "".join(f"\n{line.strip()}" for line in text.splitlines() if line.strip()) + "\n"

    scripts = (path.read_text(encoding="utf-8") for path in block.page.parent.glob("*.py"))
    if not any(bare(block.text) in bare(text) for text in scripts):
        raise block.error("no script beside the page has these lines")


def _entry(table, block):
    """Look the block up in one of the tables of `Support`."""
    return next((value for key, value in table.items() if key in block.text), None)

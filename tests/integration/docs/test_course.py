"""The course in docs/tutorial: its scripts run and can fail, and its chapters tell the truth."""

import ast
import contextlib
import functools
import io
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
import textwrap
from unittest import mock
from xml.etree import ElementTree

import pytest
import ranks
from paths import ROOT

from zeroimpl import testing

COURSE = ROOT / "docs" / "tutorial"
CHAPTERS = sorted({path.stem for path in COURSE.glob("[0-9]_*")})

each_chapter = pytest.mark.parametrize("chapter", CHAPTERS)


def read(name):
    return (COURSE / name).read_text(encoding="utf-8")


def fenced(chapter, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", read(f"{chapter}.md"), re.M | re.S)


@contextlib.contextmanager
def in_the_course():
    """Import as a script there would, and leave no module behind for other tests to find."""
    with mock.patch.object(sys, "path", [str(COURSE), *sys.path]):
        try:
            yield
        finally:
            for path in COURSE.glob("*.py"):
                sys.modules.pop(path.stem, None)


def call_on_rank(script, call):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return main[name] if module == "__main__" else super().find_class(module, name)

    with in_the_course():
        main = runpy.run_path(script)
        function, args = Unpickler(io.BytesIO(call)).load()
        return function(*args)


def run_as_main(script, *arguments):
    """Return what a script prints, with the suite's rank processes in place of new ones."""

    def run(function, count, *args):
        call = pickle.dumps((function, args))
        return ranks.run(count, call_on_rank, script=str(script), call=call)

    ranks.run(3, os.getpid)  # started any later, they would keep the script as their __main__
    with (
        in_the_course(),
        mock.patch.object(testing, "run", run),
        mock.patch.object(sys, "argv", [str(script), *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(script), run_name="__main__")
    return printed.getvalue()


def run_by_itself(script):
    """Return what a script prints in a process of its own, in a folder that it must leave empty."""
    before, environment = set(COURSE.iterdir()), {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert not os.listdir(folder)
    assert set(COURSE.iterdir()) == before
    return done.stdout


@functools.cache
def output(chapter):
    return (run_by_itself if chapter == "5_offload" else run_as_main)(COURSE / f"{chapter}.py")


def test_the_index_lists_nine_chapters():
    assert re.findall(r"\]\((\d_\w+)\.md\)", read("README.md")) == CHAPTERS
    assert len(CHAPTERS) == 9


@each_chapter
def test_the_script_prints_what_the_chapter_says(chapter):
    assert output(chapter) in fenced(chapter, "text")
    so_far = "".join(map(output, CHAPTERS[: CHAPTERS.index(chapter) + 1]))
    for figure in re.findall(r"\d+(?:,\d{3}){2,}", read(f"{chapter}.md")):
        assert figure in so_far.split()


@each_chapter
def test_the_script_is_short(chapter):
    assert len(read(f"{chapter}.py").splitlines()) <= 150


@each_chapter
def test_excerpts_are_verbatim(chapter):
    sources = read(f"{chapter}.py") + read("toy.py")
    excerpts = fenced(chapter, "python excerpt")
    assert excerpts
    for excerpt in excerpts:
        method = excerpt.replace("\n\n\n", "\n\n")  # ruff spaces unindented methods as functions
        indented = (textwrap.indent(method, " " * depth) for depth in (0, 4, 8, 12))
        assert any(f"\n{text}" in sources for text in indented), excerpt


@each_chapter
def test_the_real_source_has_what_the_chapter_names(chapter):
    links = re.findall(r"\[([^\]]+)\]\((\.\./\.\./zeroimpl/.*?)\)", read(f"{chapter}.md"))
    assert links
    for name, path in links:
        node = ast.parse(read(path))
        for part in name.strip("`").split("."):
            node = next((inner for inner in node.body if getattr(inner, "name", "") == part), None)
            assert node is not None, f"{path} has no {name}"


def assert_is_a_picture(path):
    assert "rank" in "".join(ElementTree.parse(path).getroot().itertext()).lower()


@each_chapter
def test_the_chapter_shows_its_picture(chapter):
    assert re.findall(r"!\[.+\]\((.+)\)", read(f"{chapter}.md")) == [f"{chapter}.svg"]
    assert_is_a_picture(COURSE / f"{chapter}.svg")


def test_one_command_draws_all_pictures(tmp_path):
    small = read("pictures.py")
    smaller = {"ROWS = .*": "ROWS = 5, 7, 2", r"\(\d+, \{": "(3, {", "WARM_UP = .*": "WARM_UP = 1"}
    for large, tiny in smaller.items():
        small, count = re.subn(large, tiny, small)
        assert count
    (script := tmp_path / "small.py").write_text(small)
    run_as_main(script, str(folder := tmp_path / "pictures"))
    assert sorted(path.stem for path in folder.iterdir()) == CHAPTERS
    for path in folder.iterdir():
        assert_is_a_picture(path)


@pytest.mark.parametrize(
    ("chapter", "right", "wrong", "message"),
    [
        ("2_gradients", "    free(self.grads)\n\n", "\n", "bytes held after backward"),
        ("0_ddp", "self.shard_grads /= N", "pass", "step 0: the gradients of block 0"),
        ("5_offload", "self.file.write(", "(", "step 1: the weights of block 0"),
        ("7_experts", 'if "experts" not in name:', "if True:", "the gradients of 0.experts"),
        ("8_sequences", "block.attend = split_attend", "pass", "step 0: the gradients of 0.qkv"),
    ],
    ids=["gradients that stay", "a wrong scale", "lost moments", "reduced experts", "no trade"],
)
def test_a_planted_bug_fails_the_script(tmp_path, chapter, right, wrong, message):
    source = read(f"{chapter}.py")
    assert source.count(right) == 1
    (script := tmp_path / "planted.py").write_text(source.replace(right, wrong))
    with pytest.raises((pytest.fail.Exception, SystemExit), match=message):
        run_as_main(script)

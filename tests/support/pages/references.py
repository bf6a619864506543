"""Whether what a page points to is there: links, images, anchors, source files and commands."""

import contextlib
import functools
import io
import re
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

from pages.markdown import ROOT, anchors, blocks, code_spans, links, place
from zeroimpl import cli

FOLDERS = ("zeroimpl", "csrc", "tests", "benchmarks", "examples", "docs", ".ci")
SOURCE = re.compile(r"[\w*][\w*./-]*\.(py|pyi|h|hpp|cpp|cu|cuh|js|css|md|toml)")

# The files of other projects that pages name.
FOREIGN = {
    *("CUDACachingAllocator.cpp", "CUDAStream.cpp", "CUDAStream.h", "CachingHostAllocator.h"),
    *("Copy.cu", "ProcessGroupGloo.cpp", "ProcessGroupNCCL.cpp", "ProcessGroupNCCL.hpp"),
    *("ThreadLocalState.h", "Types.hpp", "accumulate_grad.cpp", "cuda/streams.py"),
    *("cuda_runtime_api.h", "nccl.h", "zero_to_fp32.py"),
}


def broken_references(page):
    problems = [(line, _link_problem(page, target)) for line, target in links(page)]
    own = FOREIGN | {block.file_name for block in blocks(page)}
    for line, span in code_spans(page):
        missing = (path for path in _source_paths_in(span) if not (path in own or _exists(path)))
        problems += [(line, f"there is no {path} in the source") for path in missing]
        if span.startswith("zeroimpl "):
            problems.append((line, _command_problem(span)))
    return [f"{place(page, line)}: {problem}" for line, problem in problems if problem]


def _link_problem(page, target):
    url = urlsplit(target)
    if url.scheme or url.netloc:
        return None
    path = page.parent / unquote(url.path) if url.path else page
    if not path.exists():
        return f"there is no {url.path}"
    if url.fragment and unquote(url.fragment) not in _fragments(path):
        return f"{path.name} has no #{url.fragment}"
    return None


def _command_problem(span):
    """A command in running text may be incomplete, but each of its verbs and flags must exist."""
    with contextlib.redirect_stderr(io.StringIO()) as error, contextlib.suppress(SystemExit):
        cli._parser().parse_args(span.partition("|")[0].removesuffix("...").split()[1:])
    found = re.search(r"(invalid choice|unrecognized arguments): \S+", error.getvalue())
    return found and found[0]


def _fragments(path):
    if path.suffix == ".md":
        return anchors(path)
    return {f"L{number + 1}" for number in range(path.read_bytes().count(b"\n"))}


def _source_paths_in(span):
    if SOURCE.fullmatch(span):
        return [span]
    paths = (re.fullmatch(r"([\w.]+)/[\w*./-]*", word) for word in span.split())
    return [path[0] for path in paths if path and path[1] in FOLDERS]


def _exists(span):
    """Pages leave out the first folders of a path where the text around it gives them."""
    return any(fnmatchcase(path, f"*/{span.rstrip('/')}") for path in _all_paths())


@functools.cache
def _all_paths():
    paths = [*ROOT.iterdir(), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
    return [f"/{path.relative_to(ROOT)}" for path in paths if "__pycache__" not in path.parts]

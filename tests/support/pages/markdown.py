"""Reading a page as GitHub does: its code blocks, links, anchors and code spans, with lines."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[3]
LANGUAGES = ("python", "python excerpt", "sh", "console", "json", "yaml", "text")
_COMMAND = re.compile(r"(zeroimpl|python|torchrun|make|pytest) [-\w]")


class PageError(Exception):
    """Its message begins with the page and the line."""


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # of the opening fence
    language: str
    text: str

    @property
    def file_name(self):
        found = re.match(r"# ([\w-]+\.\w+)\n", self.text)
        return found and found[1]

    def error(self, message, offset=0):
        return PageError(f"{place(self.page, self.line + offset)}: {message}")


def all_pages():
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT) if page.is_relative_to(ROOT) else page)


def place(page, line):
    return f"{name_of(page)}:{line}"


def blocks(page):
    """Return the page's code blocks. Raises for code that is unfenced or of no known language."""
    found = []
    for token in _tokens(page):
        if token.type not in ("fence", "code_block", "html_block"):
            continue
        first, end = token.map
        block = Block(page, first + 1, token.info.strip(), token.content)
        if token.type != "fence":
            if token.type == "code_block" or "<pre" in token.content:
                raise block.error("this code is not fenced. Put it between ``` lines")
        elif block.language not in LANGUAGES:
            problem = f"the unknown language {block.language}" if block.language else "no language"
            raise block.error(f"this block has {problem}. Use one of {', '.join(LANGUAGES)}")
        elif end - first < block.text.count("\n") + 2 or f"\n{token.markup}" in block.text:
            raise block.error("this block is not closed")
        elif block.language == "text" and _COMMAND.match(block.text):
            found.append(replace(block, language="sh"))
        else:
            found.append(block)
    return found


def links(page):
    """The line and target of each link and image."""
    for line, token in _inlines(page):
        if token.type in ("link_open", "image"):
            yield line, token.attrs.get("href", token.attrs.get("src"))
        elif token.type in ("html_inline", "html_block"):
            for target in re.findall(r'\b(?:href|src|srcset)="(.*?)"', token.content):
                yield line, target


def code_spans(page):
    return [(line, token.content) for line, token in _inlines(page) if token.type == "code_inline"]


def anchors(page):
    tokens, slugs = _tokens(page), Counter()
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            words = (one.content for one in heading.children if one.type in ("text", "code_inline"))
            slugs[re.sub(r"[^\w\- ]", "", "".join(words).lower()).replace(" ", "-")] += 1
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _inlines(page):
    line = 0
    for token in _tokens(page):
        line = token.map[0] + 1 if token.map else line
        for child in token.children or [token]:
            line += child.type in ("softbreak", "hardbreak")
            yield line, child

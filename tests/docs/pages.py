"""The README and the pages under docs/, as Markdown tokens."""

import functools
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"


@functools.cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def spans_of(page):
    """Its text, code spans, links and images."""
    return [span for token in tokens_of(page) for span in token.children or ()]


def blocks_of(page, *languages):
    return [each for each in tokens_of(page) if each.type == "fence" and each.info in languages]


def for_each_page(having=bool):
    return pytest.mark.parametrize("page", [*filter(having, PAGES)], ids=lambda page: page.name)

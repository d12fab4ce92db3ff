"""Follows the README and each page of the manual as a reader would.

A page's `sh` and `python` blocks run in order, starting in an empty folder. A block with a
`title="NAME"` is written to that file. Blocks that install or test the project are left out.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
INSTALLS_OR_TESTS = re.compile(r"^(git clone|make|pip|pytest|\.ci/run)\b", re.MULTILINE)


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def steps_of(page):
    steps = []
    for block in parse(page):
        if block.type != "fence":
            continue
        step = {"where": f"{page.name}:{block.map[0] + 1}", "text": block.content}
        if title := re.search(r'title="(.+?)"', block.info):
            steps.append(step | {"action": "write", "file": title[1]})
        elif block.info == "python":
            steps.append(step | {"action": "python"})
        elif block.info == "sh" and not INSTALLS_OR_TESTS.search(block.content):
            steps.append(step | {"action": "sh"})
    return steps


def links_of(page):
    spans = [span for block in parse(page) for span in block.children or []]
    return [span.attrs[key] for span in spans for key in ("href", "src") if key in span.attrs]


def anchors_of(page):
    blocks = parse(page)
    titles = [blocks[at + 1].content for at, b in enumerate(blocks) if b.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", list(filter(steps_of, PAGES)), ids=lambda page: page.stem)
def test_the_snippets_run(page, tmp_path):
    reader = subprocess.run(
        [sys.executable, "-P", ROOT / "tests" / "reader.py", json.dumps(steps_of(page))],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        check=False,
    )
    assert reader.returncode == 0, "see the last step in the captured output"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for link in map(urlsplit, links_of(page)):
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or link.fragment in anchors_of(target), link.geturl()

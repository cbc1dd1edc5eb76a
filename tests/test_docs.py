"""The manual says what the code does, and its links lead somewhere."""

import re
import runpy

import pytest

from tests.support.prometheus import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["files"]().items():
        assert "| `" in text and path.read_text() == text, "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])

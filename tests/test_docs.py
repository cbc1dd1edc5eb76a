"""The manual says what the code does, and its links lead somewhere."""

import re
import runpy

import pytest

from gpumond import __version__
from tests.support.prometheus import ROOT

README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]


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
    assert all(f"(docs/{page.name})" in README.read_text() for page in MANUAL)


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"^## (.*)$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert versions[0] == __version__ and __version__ not in versions[1:]

"""The manual's links lead somewhere, and its Python reference matches the code."""

import inspect
import re
from pathlib import Path

import pytest

from asynccontainer import Container, Containerizer, Process

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("kind", [Containerizer, Container, Process])
def test_the_python_reference_has_every_method_with_its_parameters(kind):
    page = prose(ROOT / "docs/python.md")
    section = page.split(f"\n## {kind.__name__}\n")[1].split("\n## ")[0]
    signature = r"^\| `(async )?(\w+)\((.*?)\)(?: ->|`)"
    documented = {
        name: (bool(is_async), re.findall(r"(?:^|, )(\w+)", re.sub(r"\[.*?\]", "", parameters)))
        for is_async, name, parameters in re.findall(signature, section, re.M)
    }
    assert documented == {
        name: (inspect.iscoroutinefunction(method), list(inspect.signature(method).parameters)[1:])
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_")
    }

"""The docs' links lead somewhere, and the Python files that they name exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_FOLDERS = "benchmarks", "dllm_algorithms", "examples", "harness", "sglang_lilicorr", "tests"
PYTHON_FILES = [str(path) for name in SOURCE_FOLDERS for path in (ROOT / name).rglob("*.py")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def exists(name):
    """A page may leave out the first folders of a path."""
    return any(path.endswith(f"/{name}") for path in PYTHON_FILES)


@each_page
def test_relative_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@each_page
def test_named_python_files_exist(page):
    text = page.read_text()
    names = re.findall(r"(?<![\w./-])\w[\w/]*\.py\b", text)
    modules = re.findall(r"-m ((?:benchmarks|harness|tests)\.[\w.]*\w)", text)
    names += [module.replace(".", "/") + ".py" for module in modules]
    assert [name for name in names if not exists(name)] == []

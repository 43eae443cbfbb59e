"""What `lint-imports` cannot say: no cycle among modules, even through a lazy import."""

import graphlib
import re
from pathlib import Path

import grimp
import pytest

from sglang_lilicorr.sglang_version import TESTED

INSTALLED = "sglang_lilicorr.host.compat.installed"


def taken_from_installed(module):
    """It imports only the module that is asked of it, which may be either version's."""
    path = Path(__file__).parents[2].joinpath(*module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    lines = re.findall(rf"from {INSTALLED} import ([\w, ]+|\([^)]+)", source)
    names = re.findall(r"\w+", " ".join(lines))
    assert names, module
    return {
        f"sglang_lilicorr.host.compat.{package}.{name}"
        for package in TESTED.values()
        for name in names
    }


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("sglang_lilicorr", "dllm_algorithms", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    for name in graph.find_modules_that_directly_import(INSTALLED):
        imports[name] = imports[name] - {INSTALLED} | taken_from_installed(name)
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 150


@pytest.mark.parametrize(
    ("folder", "others"),
    [("tests", "benchmarks"), ("benchmarks", "tests"), ("harness", "tests|benchmarks")],
)
def test_tests_and_benchmarks_share_only_the_harness(folder, others, pytestconfig):
    files = [*(pytestconfig.rootpath / folder).rglob("*.py")]
    assert files
    pattern = re.compile(rf"^\s*(from|import) ({others})\b", re.MULTILINE)
    assert [file for file in files if pattern.search(file.read_text())] == []

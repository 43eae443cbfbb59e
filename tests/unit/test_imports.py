"""What `lint-imports` cannot say: no cycle among modules, even through a lazy import."""

import graphlib
import re

import grimp
import pytest


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("sglang_lilicorr", "dllm_algorithms", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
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

"""pyproject.toml declares every library that the code imports."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PACKAGES = ("sglang_lilicorr", "dllm_algorithms")
DEVELOPMENT = ("tests", "harness", "benchmarks", "examples")
DISTRIBUTIONS = {
    "flashinfer": "flashinfer-python",
    "pynvml": "nvidia-ml-py",
    "re2": "google-re2",
    "yaml": "pyyaml",
}
"""The libraries that are installed under another name than they are imported by."""


def libraries_imported_in(folders):
    modules = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module)
    names = {module.partition(".")[0] for module in modules}
    names -= {*sys.stdlib_module_names, *PACKAGES, *DEVELOPMENT}
    return {canonicalize_name(DISTRIBUTIONS.get(name, name)) for name in names}


@pytest.mark.parametrize(("folders", "extra"), [(PACKAGES, None), (DEVELOPMENT, "dev")])
def test_each_imported_library_is_declared(folders, extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"].get(extra, [])
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    imported = libraries_imported_in(folders)
    assert "torch" in imported
    assert imported - declared == set()

"""With `--matrix-slice`, pytest runs only one slice of the `matrix` tier, which the source chooses.

The whole tier is too slow for CI. Every one of its tests is in exactly one slice, so over many
commits CI runs them all. Tests of the other tiers are left alone.
"""

import hashlib
import math
from collections import defaultdict

import pytest

CASES_PER_SLICE = 2
"""A case is a single test, or the tests that share one server. It takes up to about a minute."""
MAX_SLICES_WITHOUT_SERVERS = 4
"""A module that starts no server may have hundreds of short tests, which would fill the cycle."""

_SUMMARY = pytest.StashKey[str]()


def pytest_addoption(parser):
    text = "run only this slice of the matrix tier: a number, or `source` to let its hash choose"
    parser.addoption("--matrix-slice", metavar="SLICE", help=text)


def pytest_configure(config):
    choice = config.getoption("--matrix-slice")
    if choice not in (None, "source") and not choice.isdecimal():
        raise pytest.UsageError(f"--matrix-slice is {choice!r}. Give a number, or `source`.")


def pytest_collection_modifyitems(config, items):
    choice = config.getoption("--matrix-slice")
    if choice is None:
        return
    matrix = [item for item in items if item.get_closest_marker("matrix")]
    slices = split_into_slices(matrix)
    if not slices:
        config.stash[_SUMMARY] = "No test of the matrix tier was collected."
        return
    number = source_number(config.rootpath) if choice == "source" else int(choice)
    number %= len(slices)
    chosen = slices[number]
    left_out = set(matrix) - set(chosen)
    config.hook.pytest_deselected(items=[item for item in matrix if item in left_out])
    items[:] = [item for item in items if item not in left_out]
    config.stash[_SUMMARY] = (
        f"--matrix-slice={number} (of {len(slices)} slices) has {len(chosen)} of the tier's "
        f"{len(matrix)} tests, in {chosen[0].nodeid.partition('::')[0]}"
    )
    if hasattr(config, "workeroutput"):  # Under xdist the workers collect, but do not print.
        config.workeroutput["matrix_slice"] = config.stash[_SUMMARY]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if summary := getattr(node, "workeroutput", {}).get("matrix_slice"):
        node.config.stash[_SUMMARY] = summary


def pytest_terminal_summary(terminalreporter, config):
    if _SUMMARY in config.stash:
        terminalreporter.section("slice of the matrix tier")
        terminalreporter.line(config.stash[_SUMMARY])


def split_into_slices(items):
    """Split tests into slices that lie within one module, and never divide a server's tests."""
    cases_by_module = defaultdict(lambda: defaultdict(list))
    for item in items:
        cases_by_module[item.path][_shared_setup(item) or item].append(item)
    slices = []
    for path in sorted(cases_by_module):
        cases = list(cases_by_module[path].values())
        size = CASES_PER_SLICE
        starts_servers = any("zygote" in name for case in cases for name in case[0].fixturenames)
        if not starts_servers:
            size = max(size, math.ceil(len(cases) / MAX_SLICES_WITHOUT_SERVERS))
        for first in range(0, len(cases), size):
            slices.append([item for case in cases[first : first + size] for item in case])
    return slices


def _shared_setup(item):
    """Identify the fixtures that a test shares with some, but not all, of its module's tests.

    Those are a class's fixtures, and fixtures with a parameter that outlive a single test.
    """
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    shared = []
    for name, definitions in sorted(item._fixtureinfo.name2fixturedefs.items()):
        scope = definitions[-1].scope
        if scope == "class":
            shared.append((name, item.cls))
        if scope != "function" and name in parameters:
            shared.append((name, repr(parameters[name])))
    return tuple(shared)


def source_number(root):
    """Return a hash of the Python source.

    Unlike a commit's own hash it survives a rebase, so CI runs the slice that its author ran.
    """
    digest = hashlib.sha256()
    for path in sorted(root.glob("[!.]*/**/*.py")):
        digest.update(path.read_bytes())
    return int(digest.hexdigest(), 16)

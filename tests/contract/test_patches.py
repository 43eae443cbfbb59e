"""Every change to SGLang is a `Patch` that explains itself, and that cannot fail silently."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from harness.servers import host_modules
from sglang_lilicorr import sglang_version
from sglang_lilicorr.cli import app
from sglang_lilicorr.host import patches
from sglang_lilicorr.host.patching import install, patch

LIMIT = 3


def double(number):
    return 2 * number


def test_each_says_why_it_exists_and_when_it_can_go():
    declared = host_modules.patches()
    assert len(declared) > 40
    assert [each.targets for each in declared if not (each.why and each.remove_when)] == []


def test_each_is_in_the_list():
    """One that is declared but in no group would never be installed."""
    declared = host_modules.patches()
    listed = {each for group in patches.GROUPS for each in patches.load(group)}
    assert [each.targets for each in declared if each not in listed] == []


def test_the_list_names_only_modules_with_patches():
    """This also covers the modules of the other version, which `load` skips."""
    root = Path(patches.__file__).parent
    for module in {module for group in patches.GROUPS for module in group.modules}:
        assert "\n@patch(" in root.joinpath(*module.split(".")).with_suffix(".py").read_text()


def test_each_group_is_installed_from_the_list_and_nothing_else_is():
    root = Path(patches.__file__).parent
    sources = {file: file.read_text() for file in root.parent.rglob("*.py")}
    installed = re.findall(r"patches\.install\(patches\.(\w+)\)", "".join(sources.values()))
    assert {getattr(patches, name) for name in installed} == set(patches.GROUPS)
    direct = re.compile(r"patching\.install\(|patching import .*\binstall\b")
    assert [file for file, text in sources.items() if direct.search(text)] == [root / "patches.py"]


def test_no_group_wraps_a_function_twice():
    host_modules.modules()
    for group in patches.GROUPS:
        targets = [target for each in patches.load(group) for target in each.targets]
        assert len(targets) == len(set(targets)), group


def test_the_command_prints_each_with_its_reason():
    declared = host_modules.patches()
    result = CliRunner().invoke(app, ["patches"])
    assert result.exit_code == 0, result.output
    printed = "".join(result.output.split())
    for each in declared:
        for text in (*each.targets, each.why, each.remove_when):
            assert "".join(text.split()) in printed


def test_the_architecture_page_counts_them(pytestconfig):
    host_modules.modules()
    page = " ".join((pytestconfig.rootpath / "docs" / "architecture.md").read_text().split())
    total = patches.count_places(patches.GROUPS)
    on_a_cpu = patches.count_places(patches.CPU_GROUPS)
    assert f"| {sglang_version.installed_version()} | {total} | {on_a_cpu} |" in page


def here(name, hook):
    return [patch(name, root=__name__, remove_when="The test ends.")(hook)]


@pytest.mark.parametrize(("name", "cause"), [("renamed", "no attribute"), ("LIMIT", "unchanged")])
def test_one_that_does_not_apply_is_an_error(name, cause):
    with pytest.raises(RuntimeError, match=f"could not patch .*{name}.*{cause}"):
        install(here(name, lambda original: original))


def test_one_is_inert_while_we_are_not_selected():
    selected = [True]
    install(here("double", lambda original, number: original(number) + 1), only_while=selected.pop)
    assert double(1) == 3
    selected.append(False)
    assert double(1) == 2

"""Every change to SGLang is a `Patch` that explains itself, and that cannot fail silently."""

import pytest

from harness.servers import host_modules
from sglang_lilicorr.host.compat import versions
from sglang_lilicorr.host.patching import install, patch

LIMIT = 3


def double(number):
    return 2 * number


def test_each_says_why_it_exists_and_when_it_can_go():
    patches = host_modules.patches()
    assert len(patches) > 40
    assert [one.targets for one in patches if not (one.why and one.remove_when)] == []


def test_the_architecture_page_counts_them(pytestconfig):
    page = " ".join((pytestconfig.rootpath / "docs" / "architecture.md").read_text().split())
    targets = [
        (one.hook.__module__, name) for one in host_modules.patches() for name in one.targets
    ]
    on_a_cpu = sum(".cpu" in module for module, _ in targets)
    assert f"| {versions.installed_version()} | {len(targets)} | {on_a_cpu} |" in page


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

"""CI's check of skips and its slices of the matrix tier, each in a pytest run of its own."""

import re
from pathlib import Path

import pytest

from tests.plugins import matrix_slices, skips

PLUGINS = "-p", "tests.plugins.skips", "-p", "tests.plugins.matrix_slices"
XDIST = "-p", "xdist.plugin", "-n", "2"
SKIPS = """
    import pytest

    def test_runs(): ...

    @pytest.mark.skip(reason="needs a GPU")
    @pytest.mark.parametrize("case", [1, 2])
    def test_on_a_gpu(case): ...
"""
SERVERS = """
    import pytest

    pytestmark = pytest.mark.matrix

    @pytest.fixture(scope="session")
    def zygote(): ...

    @pytest.fixture(scope="module", params="abc")
    def served(zygote): ...

    def test_first(served): ...
    def test_second(served): ...

    @pytest.mark.parametrize("flags", range(3))
    def test_own_server(flags, zygote): ...
"""
MANY_SHORT = """
    import pytest

    def test_other_tier(): ...

    @pytest.mark.matrix
    @pytest.mark.parametrize("case", range(40))
    def test_short(case): ...
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    pytester.makeini("[pytest]\nmarkers = matrix")
    return pytester


@pytest.mark.parametrize("options", [(), XDIST], ids=["one process", "xdist"])
def test_every_kind_of_unlisted_skip_fails_the_run(project, options):
    project.makepyfile(
        test_listed=SKIPS,
        test_module="import pytest; pytest.importorskip('no_such_library')",
        test_unlisted="""
            import pytest

            @pytest.fixture
            def data(): pytest.skip("in a fixture")

            def test_fixture(data): ...
            def test_body(): pytest.skip("in the body")

            @pytest.mark.parametrize("case", [])
            def test_no_cases(case): ...

            @pytest.mark.xfail(run=False, reason="known")
            def test_xfail(): ...
        """,
    )
    result = project.runpytest_subprocess(*PLUGINS, "--strict-skips", *options)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert result.stdout.str().count("ERROR: this skip is not expected") == 5
    result.stdout.fnmatch_lines(["   1 could not import 'no_such_library'*", "*test_module.py*"])
    result.stdout.fnmatch_lines(["   2 needs a GPU"])


def test_listed_skips_pass_and_are_shown(project):
    project.makepyfile(SKIPS)
    result = project.runpytest_subprocess(*PLUGINS, "--strict-skips")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["*skips by reason*", "   2 needs a GPU"])


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_gpus_skips_are_expected_only_on_one(has_gpu, monkeypatch):
    monkeypatch.setattr(skips, "_has_gpu", lambda: has_gpu)
    assert skips.is_expected("needs the CPU platform") == has_gpu


def test_the_slices_hold_each_test_once_and_keep_a_servers_tests_together(project):
    project.makepyfile(test_servers=SERVERS, test_short=MANY_SHORT)
    items, _ = project.inline_genitems()
    matrix = [item for item in items if item.get_closest_marker("matrix")]
    slices = [[item.name for item in part] for part in matrix_slices.split_into_slices(matrix)]
    assert sorted(name for part in slices for name in part) == sorted(item.name for item in matrix)
    assert slices[0] == ["test_first[a]", "test_second[a]", "test_first[b]", "test_second[b]"]
    assert [len(part) for part in slices] == [4, 3, 2, 10, 10, 10, 10]


def test_the_source_chooses_the_slice_and_its_number_repeats_it(project):
    def passed(*options):
        result = project.runpytest_subprocess(*PLUGINS, "-rp", *options)
        result.stdout.fnmatch_lines([f"--matrix-slice={number} (of 4 slices) has 10 of *"])
        return set(re.findall(r"^PASSED \S+::(\S+)", result.stdout.str(), re.MULTILINE))

    project.makepyfile(MANY_SHORT)
    project.mkpydir("package")
    number = matrix_slices.source_number(project.path) % 4
    expected = {"test_other_tier", *(f"test_short[{10 * number + case}]" for case in range(10))}
    assert passed("--matrix-slice=source", *XDIST) == expected
    assert passed(f"--matrix-slice={number}") == expected


def test_a_change_to_the_source_changes_the_slice(tmp_path):
    (tmp_path / "package").mkdir()
    numbers = []
    for source in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "package/module.py").write_text(source)
        numbers.append(matrix_slices.source_number(tmp_path))
    assert numbers[0] == numbers[2] != numbers[1]

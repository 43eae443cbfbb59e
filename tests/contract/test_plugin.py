"""The entry points: inert unless needed, and clear under an untested SGLang."""

import os
import subprocess
import sys
from importlib.metadata import EntryPoint, requires

import pytest
import torch
from packaging.requirements import Requirement

from harness.models import tiny
from harness.servers.versions import BEFORE_1_0
from sglang_lilicorr import envs, plugin, sglang_version
from sglang_lilicorr.host import untested
from sglang_lilicorr.host.cpu_platform import activation

ALLOW_UNTESTED = envs.UNTESTED_SGLANG.name


@pytest.fixture
def no_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert plugin.activate_cpu_platform() == activation.PLATFORM


@pytest.mark.parametrize("device", [torch.cuda, torch.xpu, torch.mps])
def test_the_cpu_platform_yields_to_a_device(device, no_device, monkeypatch):
    monkeypatch.setattr(device, "is_available", lambda: True)
    assert plugin.activate_cpu_platform() is None


def test_it_yields_to_sglangs_cpu_engine(no_device, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    assert plugin.activate_cpu_platform() is None


def test_it_yields_to_another_platform_plugin(no_device, monkeypatch):
    group = "sglang.srt.platforms"
    installed = [*activation.entry_points(group=group), EntryPoint("tpu", "tpu:activate", group)]
    monkeypatch.setattr(activation, "entry_points", lambda group: installed)
    assert plugin.activate_cpu_platform() is None


def run_beside(tmp_path, distribution, files, *args, **variables):
    """Python, with one more distribution's metadata ahead of the installed ones."""
    name, version = distribution.split("-")
    info = tmp_path / f"{distribution}.dist-info"
    info.mkdir(exist_ok=True)
    for file, text in {"METADATA": f"Name: {name}\nVersion: {version}\n", **files}.items():
        (info / file).write_text(text)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, **variables}
    return subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_unselected_we_patch_nothing_where_the_platform_is_not_ours(tmp_path):
    (tmp_path / "other.py").write_text("def activate(): return None")
    script = """
import sys, torch
from sglang.srt.plugins import load_plugins
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
load_plugins()
assert SpeculativeAlgorithm.from_string("LILICORR").is_dflash()
assert "record_stream" not in vars(torch.Tensor)
assert "sglang_lilicorr.host.patching" not in sys.modules
assert "sglang_lilicorr.host.patches" not in sys.modules
"""
    entry = {"entry_points.txt": "[sglang.srt.platforms]\nother = other:activate\n"}
    result = run_beside(tmp_path, "other-1.0", entry, "-c", script)
    assert result.returncode == 0, result.stderr


LATER = f"sglang-{sglang_version.installed_version()}.post9"
LAUNCH = """
import runpy, sys
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
if sys.argv[1].startswith("--"):
    runpy.run_module("sglang.launch_server", run_name="__main__")
load_plugins()
ServerArgs(sys.argv[1], device="cpu", **eval(sys.argv[2])).resolve_once()
print("sglang_lilicorr.host.patching" in sys.modules)
"""
RENAMES = """
from sglang.srt.managers.tp_worker import TpModelWorker
del TpModelWorker.init_cuda_graphs
def register(): pass
"""


@pytest.fixture
def later_sglang(monkeypatch):
    monkeypatch.setattr(sglang_version, "installed_version", lambda: "1.2.0")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    untested._why_refused.cache_clear()


@pytest.mark.parametrize("flag", ["--speculative-algorithm=lilicorr", "--dllm-algorithm=credit"])
def test_under_an_untested_sglang_our_flags_stop_the_plugin_with_the_fix(
    flag, later_sglang, monkeypatch
):
    monkeypatch.setattr(untested, "_differences", list)
    monkeypatch.setattr(sys, "argv", ["sglang", flag])
    with pytest.raises(SystemExit, match=rf"but 1\.2\.0 is installed.*set {ALLOW_UNTESTED}=1"):
        plugin.register()
    assert plugin.activate_cpu_platform() is None


@(pytest.mark.matrix if BEFORE_1_0 else pytest.mark.slow)  # CI has it on the newer one.
class TestUnderAnUntestedSglang:
    """Through SGLang's own entry points, which swallow most of what a plugin raises."""

    @pytest.fixture
    def engine(self, tmp_path):
        tiny.save_target("llama", tmp_path / "model")

        def resolve(arguments, **variables):
            given = "-c", LAUNCH, tmp_path / "model", repr(arguments)
            return run_beside(tmp_path, LATER, {}, *given, **variables)

        return resolve

    def test_unselected_we_change_nothing(self, engine):
        result = engine({})
        assert result.stdout.split()[-1:] == ["False"], result.stderr
        assert "tested with" not in result.stderr

    def test_the_variable_lets_an_engine_go_on_if_the_checks_pass(self, engine, tmp_path):
        drafter = str(tiny.save_drafter(tmp_path / "drafter", tiny.KINDS["LiLiCorr"]))
        arguments = {"speculative_algorithm": "LILICORR", "speculative_draft_model_path": drafter}
        result = engine(arguments, **{ALLOW_UNTESTED: "1", "SGLANG_CACHE_DIR": str(tmp_path)})
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("Comparing its interfaces") == 1

    @pytest.mark.matrix
    @pytest.mark.parametrize(
        "arguments", [{"speculative_algorithm": "LILICORR"}, {"dllm_algorithm": "credit"}]
    )
    def test_without_it_an_engine_is_refused(self, arguments, engine):
        assert f"set {ALLOW_UNTESTED}=1" in engine(arguments).stderr.splitlines()[-1]

    def test_a_difference_is_named_and_no_variable_goes_past_it(self, tmp_path):
        (tmp_path / "renames.py").write_text(RENAMES)
        entry = {"entry_points.txt": "[sglang.srt.plugins]\nrenames = renames:register\n"}
        given = "-c", LAUNCH, "--model-path", "unused", "--speculative-algorithm", "LILICORR"
        result = run_beside(tmp_path, LATER, entry, *given, **{ALLOW_UNTESTED: "1"})
        assert result.returncode == 1
        assert "TpModelWorker.init_cuda_graphs is gone.\nRun: pip install" in result.stderr


def test_pip_keeps_each_tested_version_and_any_later_one():
    requirements = map(Requirement, requires("sglang-lilicorr"))
    (ours,) = (requirement for requirement in requirements if requirement.name == "sglang")
    assert all(version in ours.specifier for version in (*sglang_version.TESTED, "1.2.0"))

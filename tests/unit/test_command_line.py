"""What all commands share: the version, and servers that end with the command."""

import os
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress

import psutil
import pytest
from typer.testing import CliRunner

from sglang_lilicorr.cli import app

# It stands for `sglang.launch_server`, whose start would take a minute. It also has a child.
SERVER = """
import subprocess, time
subprocess.Popen(["sleep", "60"])
print("ready to roll", flush=True)
time.sleep(60)
"""
COMMAND = """
import os, sys, time
from sglang_lilicorr.local_server import launched_server

with launched_server([], os.environ | {"PYTHONPATH": sys.argv[1]}) as server:
    server.wait()
    print(server.pid, flush=True)
    time.sleep(60)
"""


def test_the_version(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(app, ["--version"])
    assert result.exit_code == 0
    assert result.output.startswith(f"lilicorr {project['version']} (SGLang ")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_leaves_no_process_and_no_log(ending, tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/__init__.py").touch()
    (tmp_path / "sglang/launch_server.py").write_text(SERVER)
    (scratch := tmp_path / "scratch").mkdir()
    env = os.environ | {"TMPDIR": str(scratch)}
    command = [sys.executable, "-c", COMMAND, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
        server = psutil.Process(int(process.stdout.readline()))
        family = [server, *server.children(recursive=True)]
        assert "sleep" in [member.name() for member in family]
        process.send_signal(ending)
    deadline = time.monotonic() + 10
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert list(scratch.iterdir()) == []

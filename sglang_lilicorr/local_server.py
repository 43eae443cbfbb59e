"""Runs an SGLang server as a subprocess that cannot outlive the command that started it.

`sglang.Engine` would avoid the subprocess, but when it fails it kills the process that hosts it.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sglang_lilicorr.errors import LiLiCorrError

_KILL_GROUP_ON_EXIT = 'exec 3<&0 </dev/null; { read -r _ <&3; kill -s KILL 0; } & exec "$@" 3<&-'
"""A shell script that starts a watcher in its process group, and then runs its arguments.

The watcher waits on a pipe from this process. The kernel closes that pipe however this process
ends, even by SIGKILL. The watcher then kills the whole group: the server and all its children.
The pipe arrives as stdin, and is moved to descriptor 3 so that only the watcher keeps it.
"""
_READY = "ready to roll"
"""SGLang logs this once it has warmed up."""
_LOG_LINES_SHOWN = 20


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_ready(log: Path, is_running: Callable[[], bool]) -> None:
    """Wait until a server's log says that it is ready. If it exits, show the end of the log."""
    while _READY not in log.read_text(errors="replace"):
        if not is_running():
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
            raise LiLiCorrError(f"The server did not start. Its log ends:\n{tail}")
        time.sleep(0.2)


class Launched(NamedTuple):
    """A server that has been started, but may not be ready yet."""

    url: str
    pid: int
    wait: Callable[[], None]
    """This returns once the server is ready."""


@contextmanager
def launched_server(args: Sequence[str], env: Mapping[str, str]) -> Iterator[Launched]:
    """Launch `sglang.launch_server` with `args` on a free port, and kill it afterwards."""
    port = free_port()
    command = [sys.executable, "-m", "sglang.launch_server", *args, "--port", str(port)]
    with (
        # The log may hold prompts. With no name, it is hidden from others and gone after a kill.
        tempfile.TemporaryFile("ab") as log,
        subprocess.Popen(
            ["/bin/sh", "-c", _KILL_GROUP_ON_EXIT, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        ) as process,
        _exiting_cleanly_on_signals(),
    ):
        try:
            log_path = Path(f"/proc/self/fd/{log.fileno()}")
            wait = partial(wait_until_ready, log_path, lambda: process.poll() is None)
            yield Launched(f"http://127.0.0.1:{port}", process.pid, wait)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def running_server(args: Sequence[str]) -> Iterator[str]:
    """Launch a server in our own environment, and yield its URL once it is ready."""
    with launched_server(args, os.environ) as server:
        server.wait()
        yield server.url


@contextmanager
def _exiting_cleanly_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that `finally` blocks run as after Ctrl-C.

    The server has its own session, so no signal from the terminal reaches it.
    """
    previous_handlers = {
        ending: signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
        for ending in (signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for ending, handler in previous_handlers.items():
            signal.signal(ending, handler)

"""A real SGLang server as a subprocess. A failing engine would kill a process that hosted it."""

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

_ENDING_WITH_US = 'exec 3<&0 </dev/null; { read -r _ <&3; kill -s KILL 0; } & exec "$@" 3<&-'
"""A shell script that becomes its arguments' command, and leaves a watcher in its process group.

The watcher's input is a pipe from us. The kernel closes it however we end, even by SIGKILL, and
the watcher then kills the whole group: the server, its scheduler and its other children.
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_ready(log: Path, is_running: Callable[[], bool]) -> None:
    while "ready to roll" not in log.read_text(errors="replace"):
        if not is_running():
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
            raise LiLiCorrError(f"The server did not start. Its log ends:\n{tail}")
        time.sleep(0.2)


class Launched(NamedTuple):
    url: str
    pid: int
    wait: Callable[[], None]
    """Returns once the server is ready."""


@contextmanager
def launched_server(args: Sequence[str], env: Mapping[str, str]) -> Iterator[Launched]:
    """Launch `sglang.launch_server` with `args` on a free port, and kill it afterwards."""
    port = free_port()
    command = [sys.executable, "-m", "sglang.launch_server", *args, "--port", str(port)]
    with (
        # The log may hold prompts. It has no name, so no one else reads it and no kill leaves it.
        tempfile.TemporaryFile("ab") as log,
        subprocess.Popen(
            ["/bin/sh", "-c", _ENDING_WITH_US, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        ) as process,
    ):
        # In its own session, the server hears neither Ctrl-C nor a closing terminal.
        endings = (signal.SIGTERM, signal.SIGHUP)
        handlers = [signal.signal(end, lambda number, _: sys.exit(128 + number)) for end in endings]
        try:
            log_path = Path(f"/proc/self/fd/{log.fileno()}")
            wait = partial(wait_until_ready, log_path, lambda: process.poll() is None)
            yield Launched(f"http://127.0.0.1:{port}", process.pid, wait)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for end, handler in zip(endings, handlers, strict=True):
                signal.signal(end, handler)


@contextmanager
def running_server(args: Sequence[str]) -> Iterator[str]:
    """The URL of a server that is ready."""
    with launched_server(args, os.environ) as server:
        server.wait()
        yield server.url

"""Imports SGLang once, then forks a real server for each JSON line on standard input.

A cold start is nearly all imports, in each of three processes. Forking skips them and nothing else.
CUDA does not survive a fork, so on a GPU each server imports for itself and spawns as usual.
"""

import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import traceback
from contextlib import suppress

import psutil
import torch

from harness.servers.device import ON_GPU

_PROBES = "LILICORR_TEST_PROBES"


def install_probes():
    from sglang.srt.plugins import load_plugins

    load_plugins()
    folder, names = json.loads(os.environ[_PROBES])
    for name in names:
        pkgutil.resolve_name(name if ":" in name else f"harness.probes.common:{name}")(folder)


def serve(args, probes, env, folder, threads):
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log = os.open(f"{folder}/server.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if not ON_GPU:
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *args, **kwargs: None
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(threads))
    os.environ |= env
    os.environ[_PROBES] = json.dumps([folder, probes])
    install_probes()
    run_server(prepare_server_args(args))


def main():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's thread pool does not survive a fork.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if not ON_GPU:
        importlib.import_module("sglang.srt.entrypoints.http_server")
        importlib.import_module("sglang.srt.models.registry")
    gc.freeze()  # A collection would copy the pages that the servers share.
    gc.unfreeze = lambda: None  # SGLang calls it after each capture, and collects.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, file=replies)
            continue
        try:
            serve(**json.loads(line), threads=threads)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    # Input also ends when the tests are killed, and no server may outlive them.
    for server in psutil.Process().children():
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # In a process that a server has spawned.
    install_probes()

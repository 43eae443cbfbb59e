"""A prefill server and a decode server, behind the one thing that SGLang's router does."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness.servers.server import quiet_port

PROBES = "harness.probes.features:loopback", "harness.probes.features:host_memory"
DIRECT = "--hicache-io-backend direct --hicache-mem-layout layer_first"
"""The copies to and from host memory that the probe stands in for."""


@contextmanager
def pair(start):
    """`start(flags, probes)` launches one. Yields the decode server, and a `generate` for both."""
    port, rooms = quiet_port(), itertools.count(1)
    flags = f"--disaggregation-bootstrap-port {port} {DIRECT} --disaggregation-mode"
    with (
        ThreadPoolExecutor(8) as pool,  # First in, so that no request outlasts the servers.
        start(f"{flags} prefill", PROBES) as prefill,
        start(f"{flags} decode", PROBES) as decode,
    ):

        def generate(ids, count, extra=None, **options):
            room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, **(extra or {})}
            room["bootstrap_room"] = next(rooms)
            first = pool.submit(prefill.generate, ids, count, room, **options)
            answer = decode.generate(ids, count, room, **options)
            first.result()
            return answer

        yield decode, generate

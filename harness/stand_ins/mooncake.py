"""Mooncake's transfer engine, over a loopback socket. It writes only to registered memory."""

import ctypes
import sys
import threading
from multiprocessing.connection import Client, Listener
from types import SimpleNamespace


class TransferEngine:
    def initialize(self, *_how):
        self._regions, self._listener = [], Listener(("127.0.0.1", 0), backlog=64)
        threading.Thread(target=self._receive, daemon=True).start()
        return 0

    def get_rpc_port(self):
        return self._listener.address[1]

    def batch_register_memory(self, starts, sizes):
        self._regions += [range(a, a + size + 1) for a, size in zip(starts, sizes, strict=True)]
        return 0

    def register_memory(self, start, size):
        return self.batch_register_memory([start], [size])

    def batch_transfer_sync_write(self, session, sources, places, sizes):
        with Client(("127.0.0.1", int(session.rpartition(":")[2]))) as peer:
            peer.send([*zip(places, map(ctypes.string_at, sources, sizes), strict=True)])
            return peer.recv()

    def _receive(self):
        while True:
            with self._listener.accept() as peer:
                writes = peer.recv()
                is_inside = all(
                    any(place in one and place + len(data) in one for one in self._regions)
                    for place, data in writes
                )
                for place, data in writes if is_inside else ():
                    ctypes.memmove(place, data, len(data))
                peer.send(0 if is_inside else -1)


def install():
    sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=TransferEngine)

"""The sessions that have opted out of a recording.

Each has an empty file in the recording's folder. So all of a server's processes know of it, and so
does a server that starts later.
"""

import threading
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from sglang_lilicorr.recording.format import REQUESTS

OPTED_OUT = "opted-out"
METADATA_KEY = "sessions"
"""In a request's file: the keys of its sessions, with spaces between them."""


class PrivateSessions:
    """A session is known by its `consent.session_key`."""

    def __init__(self, recording: Path) -> None:
        self._marks = recording / OPTED_OUT
        self._requests = recording / REQUESTS
        self._unmarked: set[str] = set()
        """Those that the disk had no room for."""
        self._sessions_of_files: dict[str, list[str]] = {}
        self._lock = threading.Lock()

    def has_any(self, sessions: Iterable[str]) -> bool:
        return any(key in self._unmarked or (self._marks / key).exists() for key in sessions)

    def mark(self, sessions: Iterable[str]) -> None:
        for key in sessions:
            try:
                self._marks.mkdir(0o700, exist_ok=True)
                (self._marks / key).touch(0o600)
            except OSError:
                self._unmarked.add(key)

    def erase(self, sessions: Iterable[str]) -> None:
        """Mark them, and delete their turns and the turns that those continue."""
        unwanted = set(sessions)
        self.mark(unwanted)
        with self._lock:
            known = self._sessions_of_files
            names = [path.name for path in self._requests.glob("*.safetensors")]
            self._sessions_of_files = {
                name: known[name] if name in known else self._read_sessions(name) for name in names
            }
            # A name begins with its time, so a turn comes before the one that it continues.
            for name, keys in sorted(self._sessions_of_files.items(), reverse=True):
                if unwanted.intersection(keys):
                    unwanted.update(keys)
                    (self._requests / name).unlink(missing_ok=True)

    def _read_sessions(self, name: str) -> list[str]:
        try:
            with safe_open(self._requests / name, "numpy") as file:
                return str((file.metadata() or {}).get(METADATA_KEY, "")).split()
        except (OSError, SafetensorError):  # A writer has deleted it, or it is damaged.
            return []

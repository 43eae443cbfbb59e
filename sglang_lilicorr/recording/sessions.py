"""Keeps track of the sessions that have opted out of a recording, and deletes their turns.

Each such session has an empty file in the recording's folder. That way all of a server's processes
know of it, and so does a server that starts later.
"""

import threading
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from sglang_lilicorr.recording.format import REQUESTS

OPTED_OUT = "opted-out"
METADATA_KEY = "sessions"
"""Under this key, the metadata of a request's file lists its sessions, separated by spaces."""


class PrivateSessions:
    """The opted-out sessions of one recording, each known by its `consent.session_key`."""

    def __init__(self, recording: Path) -> None:
        self._marks = recording / OPTED_OUT
        self._requests = recording / REQUESTS
        self._unmarked: set[str] = set()
        """The sessions whose file could not be written, such as on a full disk."""
        self._sessions_of_files: dict[str, list[str]] = {}
        """This caches the metadata of the requests' files, by file name."""
        self._lock = threading.Lock()

    def has_any(self, sessions: Iterable[str]) -> bool:
        """Whether any of these sessions has opted out."""
        return any(key in self._unmarked or (self._marks / key).exists() for key in sessions)

    def mark(self, sessions: Iterable[str]) -> None:
        """Note that these sessions have opted out, so that no later turn is written."""
        for key in sessions:
            try:
                self._marks.mkdir(0o700, exist_ok=True)
                (self._marks / key).touch(0o600)
            except OSError:
                self._unmarked.add(key)

    def erase(self, sessions: Iterable[str]) -> None:
        """Mark these sessions, and delete their turns and the earlier turns that those continue."""
        unwanted = set(sessions)
        self.mark(unwanted)
        with self._lock:
            known = self._sessions_of_files
            names = [path.name for path in self._requests.glob("*.safetensors")]
            self._sessions_of_files = {
                name: known[name] if name in known else self._read_sessions(name) for name in names
            }
            # A name begins with its time. Going from the newest, one pass follows a chain of turns.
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

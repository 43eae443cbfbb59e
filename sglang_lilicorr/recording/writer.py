"""The thread that puts transcripts together and writes them. The step never waits for it."""

import logging
import threading
import zlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from sglang_lilicorr.recording.prefixes import Prefixes
from sglang_lilicorr.recording.store import Store
from sglang_lilicorr.recording.transcript import Transcript

logger = logging.getLogger(__name__)

MOST_BYTES = 2 << 30
"""Of host memory, for what waits and for the requests that still run."""
_PRIVATE_BYTES, _PRIVATE_PROMPTS = 256 << 20, 256


class Writer:
    """Each of its counts is written by one thread alone."""

    def __init__(self, store: Store) -> None:
        self._store, self._prefixes = store, Prefixes()
        self._jobs: SimpleQueue[tuple[Callable[[], None], int]] = SimpleQueue()
        self._running: set[Transcript] = set()
        self._private: deque[Transcript] = deque()
        self._given = self._done = self._held = 0
        self.counts = Counter(saved=0, failed=0, incomplete=0)
        threading.Thread(target=self._work, name="lilicorr-recording", daemon=True).start()

    @property
    def is_behind(self) -> bool:
        return self._given - self._done + self._held > MOST_BYTES

    def later(self, job: Callable[[], None], nbytes: int = 0) -> None:
        self._given += nbytes
        self._jobs.put((job, nbytes))

    def begin(self, transcript: Transcript, cached: int) -> None:
        def job() -> None:
            self._running.add(transcript)
            missing = self._prefixes.fill(transcript, cached)
            self.counts["incomplete"] += bool(missing) and not transcript.is_private
            self._prefixes.add(transcript, transcript)

        self.later(job)

    def end(self, transcript: Transcript, answer: Sequence[int]) -> None:
        def job() -> None:
            self._running.discard(transcript)
            if transcript.is_private:
                self._keep_in_memory(transcript)
                return
            self._prefixes.remove(transcript)
            key = zlib.crc32(transcript.tokens.tobytes())
            transcript.end(answer)
            if (tensors := transcript.tensors()) is not None:
                start = len(tensors["tokens"]) - len(tensors["top_ids"])
                if path := self._store.add(tensors, key, start, transcript.sessions):
                    self._prefixes.add(transcript, path)
                    self.counts["saved"] += 1

        self.later(job)

    def _keep_in_memory(self, transcript: Transcript) -> None:
        """It may be the only request that has computed a system prompt."""
        (kept := self._private).append(transcript)
        while len(kept) > _PRIVATE_PROMPTS or sum(one.nbytes for one in kept) > _PRIVATE_BYTES:
            self._prefixes.remove(kept.popleft())

    def _work(self) -> None:
        while True:
            job, nbytes = self._jobs.get()
            try:
                job()
            except Exception as error:  # Nothing here may reach the server.
                self.counts["failed"] += 1
                if (count := self.counts["failed"]).bit_count() == 1:
                    logger.warning(
                        "LILICORR could not record %d requests so far: %s. Serving goes on. Free "
                        "some disk, or change SGLANG_LILICORR_RECORD_GB.",
                        count,
                        error,
                        exc_info=not isinstance(error, OSError),
                    )
            del job
            self._held = sum(transcript.nbytes for transcript in self._running)
            self._done += nbytes

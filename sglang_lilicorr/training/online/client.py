"""A running LILICORR server, as `adapt` and `train --server` speak to it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.http_client import QUICK_SECONDS, HttpClient, Refused, Unauthorized


class ServedDrafter(msgspec.Struct):
    path: str
    fingerprint: str
    is_packed: bool
    embedding_scale: float


class RecordingState(msgspec.Struct):
    folder: str
    cap: int
    saved: int
    dropped: int
    failed: int
    incomplete: int


class _Ours(msgspec.Struct):
    drafter: ServedDrafter | None = None
    recording: RecordingState | None = None


class _Scheduler(msgspec.Struct):
    lilicorr: _Ours | None = None


class _Info(msgspec.Struct):
    model_path: str
    internal_states: list[_Scheduler]
    tokenizer_path: str | None = None
    revision: str | None = None


class Served(msgspec.Struct):
    model_path: str
    tokenizer_path: str
    revision: str | None
    drafter: ServedDrafter
    recordings: list[RecordingState]
    """One for each data-parallel scheduler."""

    def recording(self) -> Path:
        if not self.recordings:
            raise LiLiCorrError(
                "The server records nothing. Start it with SGLANG_LILICORR_RECORD=FOLDER."
            )
        return Path(self.recordings[0].folder)

    def losses(self) -> list[str]:
        kinds = {
            "dropped": "were left out or cut short, as the disk was too slow",
            "failed": "could not be written; the server's log says why",
            "incomplete": "lack part of a cached prefix; /flush_cache mends that for later ones",
        }
        counts = {kind: sum(getattr(one, kind) for one in self.recordings) for kind in kinds}
        return [f"{counts[kind]:,} requests {why}." for kind, why in kinds.items() if counts[kind]]


class _Written(msgspec.Struct):
    output_ids: list[int]


@dataclass(frozen=True)
class Client:
    url: str
    api_key: str | None = None
    admin_api_key: str | None = None

    def served(self) -> Served:
        with self._http() as http:
            answer = http.get("/server_info")
        try:
            info = msgspec.json.decode(answer, type=_Info)
        except msgspec.DecodeError:
            raise LiLiCorrError(f"{self.url} is no SGLang server. Check --server.") from None
        states = [one.lilicorr for one in info.internal_states if one.lilicorr]
        if not states or states[0].drafter is None:
            raise LiLiCorrError(
                f"{self.url} does not run this version of LILICORR. Start it with "
                "--speculative-algorithm LILICORR."
            )
        names = info.model_path, info.tokenizer_path or info.model_path, info.revision
        return Served(*names, states[0].drafter, [x.recording for x in states if x.recording])

    def check_may_swap(self) -> None:
        """Fail now, and not after training, if the server will not take new weights from us.

        The request names no weights, so SGLang refuses it, but only after it has checked the key.
        """
        with suppress(Refused), self._http(self.admin_api_key) as http:
            http.post("/update_weights_from_disk", {}, QUICK_SECONDS)

    def swap(self, drafter: Path) -> None:
        """Make the server load the drafter in this folder."""
        with self._http(self.admin_api_key) as http:
            http.post("/update_weights_from_disk", {"model_path": str(drafter.resolve())})

    def generate(self, tokens: list[int], **sampling: object) -> list[int]:
        with self._http() as http:
            answer = http.post("/generate", {"input_ids": tokens, "sampling_params": sampling})
        return msgspec.json.decode(answer, type=_Written).output_ids

    @contextmanager
    def _http(self, key: str | None = None) -> Iterator[HttpClient]:
        """An HTTP client whose errors name this command's options."""
        advice = "Check --server, or start the server and run this again."
        try:
            yield HttpClient(self.url, key or self.api_key, advice)
        except Unauthorized:
            raise LiLiCorrError(
                "The server wants its key. Give --api-key, and --admin-api-key if it has one. "
                "SGLang 1.0 takes new weights only if it was started with an admin key."
            ) from None

"""A running LILICORR server, as `adapt` and `train --server` speak to it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import requests

from sglang_lilicorr.errors import LiLiCorrError

_CONNECT_SECONDS = 5


class Unreachable(LiLiCorrError):
    """The server may be starting again."""


class Refused(LiLiCorrError):
    """It has answered a request with HTTP 400."""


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
        try:
            info = msgspec.json.decode(self._call("/server_info", None, 60), type=_Info)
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
        """SGLang looks at the key before it refuses this order, which names no weights."""
        with suppress(Refused):
            self._call("/update_weights_from_disk", {}, 60, self.admin_api_key)

    def swap(self, drafter: Path) -> None:
        order = {"model_path": str(drafter.resolve())}
        self._call("/update_weights_from_disk", order, key=self.admin_api_key)

    def generate(self, tokens: list[int], **sampling: object) -> list[int]:
        answer = self._call("/generate", {"input_ids": tokens, "sampling_params": sampling})
        return msgspec.json.decode(answer, type=_Written).output_ids

    def _call(
        self, route: str, body: object, seconds: float | None = None, key: str | None = None
    ) -> bytes:
        base = (self.url if "://" in self.url else f"http://{self.url}").rstrip("/")
        headers = {"Authorization": f"Bearer {key}"} if (key := key or self.api_key) else {}
        try:
            with requests.Session() as session:
                session.trust_env = False  # It shares our disk, so it is behind no proxy.
                response = session.request(
                    "GET" if body is None else "POST",
                    base.removesuffix("/v1") + route,
                    json=body,
                    headers=headers,
                    timeout=(_CONNECT_SECONDS, seconds),
                )
        except requests.RequestException as error:
            raise Unreachable(
                f"{self.url} does not answer ({type(error).__name__}). Check --server, or start "
                "the server and run this again."
            ) from None
        if response.status_code in (401, 403):
            raise LiLiCorrError(
                f"The server wants its key for {route}. Give --api-key, and --admin-api-key if "
                "it has one. SGLang 1.0 takes new weights only if it was started with that key."
            )
        if not response.ok:
            kind = {400: Refused, 503: Unreachable}.get(response.status_code, LiLiCorrError)
            raise kind(f"{base}{route} answered {response.status_code}: {response.text:.1000}")
        return response.content

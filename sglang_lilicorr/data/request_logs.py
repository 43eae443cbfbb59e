"""SGLang's request log, as `--log-requests --log-requests-format json` writes it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from sglang_lilicorr.data.files import Located, at_line, lines
from sglang_lilicorr.data.messages import NOT_TEXT, Unusable
from sglang_lilicorr.data.reading import ReadOptions

_ENTRY = re.compile(r'\s*\[[^\]]*\] (\{".*)')
_AS_TEXT = re.compile(r"\s*\[[^\]]*\] (Receive|Receive OpenAI|Finish): obj=")
_LINES_SEARCHED = 2000
_CUT = 2048 + len("...")
"""The length of a text that --log-requests-level 2 has shortened."""
_SHORTENED = "the log has shortened it. Log with --log-requests-level 3."
_NO_TEXT = "the log lacks its prompt. Log with --log-requests-level 3."


def is_log(path: Path, reading: ReadOptions) -> bool:
    """A server's whole output begins with other lines."""
    for line in islice(lines(path, reading.encoding), _LINES_SEARCHED):
        if _AS_TEXT.match(line) or ((entry := _ENTRY.match(line)) and '"obj"' in entry[1]):
            return True
    return False


def requests(path: Path, reading: ReadOptions) -> Iterator[Located]:
    """A request has up to three entries: from its OpenAI route, at its start and at its end.

    The second has every route's prompt as the model saw it, so it is preferred.
    """
    events = {entry.get("event") for _, entry in _entries(path, reading) if "obj" in entry}
    kinds = ("request.received", "request.received.openai", "request.finished", None)
    wanted = next((kind for kind in kinds if kind in events), None)
    for number, entry in _entries(path, reading):
        if not entry:
            yield number, Unusable("the line is no whole entry of a request.")
        elif entry.get("event") == wanted and isinstance(request := entry.get("obj"), dict):
            yield from ((number, record) for record in _records(request))


def _entries(path: Path, reading: ReadOptions) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in enumerate(lines(path, reading.encoding), 1):
        if _AS_TEXT.match(line):
            raise at_line(path, number, "this log is not JSON. Add --log-requests-format json.")
        try:
            entry = json.loads(found[1]) if (found := _ENTRY.match(line)) else {}
        except ValueError:  # The server was killed here.
            entry = {}
        if line.strip():
            yield number, entry


def _records(request: dict[str, object]) -> Iterator[object]:
    if "messages" in request or "prompt" in request:
        yield Unusable(_SHORTENED) if _is_shortened(request) else {"body": request}
        return
    if str(request.get("rid")).startswith("HEALTH_CHECK"):
        yield Unusable("it is a health check.")
        return
    if any(request.get(f"{kind}_data") for kind in ("image", "audio", "video")):
        yield Unusable(NOT_TEXT)
        return
    given = request.get("input_ids") or request.get("text")
    is_batch = isinstance(given, list) and not isinstance(given[0], int)
    for one in given if isinstance(given, list) and is_batch else [given]:
        if not one or _is_shortened(one):
            yield Unusable(_SHORTENED if one else _NO_TEXT)
        else:
            yield {"body": {"prompt": one}}


def _is_shortened(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_is_shortened, value.values()))
    if isinstance(value, list):
        return (len(value) == 2049 and value[1024] == "...") or any(map(_is_shortened, value))
    return isinstance(value, str) and len(value) == _CUT and value[1024:1027] == "..."

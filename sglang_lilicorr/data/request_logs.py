"""Reads prompts from the log that SGLang writes under `--log-requests-format json`."""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from sglang_lilicorr.data.files import error_at_line, read_lines
from sglang_lilicorr.data.given_answers import LOGGED_TOKENS
from sglang_lilicorr.data.messages import NOT_TEXT, UnusableRecord
from sglang_lilicorr.data.reading import NumberedRecord, ReadOptions

# Each line of a log starts with a timestamp in brackets.
_JSON_ENTRY = re.compile(r'\s*\[[^\]]*\] (\{".*)')
_TEXT_ENTRY = re.compile(r"\s*\[[^\]]*\] (Receive|Receive OpenAI|Finish): obj=")
_LINES_SEARCHED = 2000
"""A server's whole output has many lines of start-up before its first request."""

_EVENTS_BY_PREFERENCE = ("request.received", "request.received.openai", "request.finished")
"""SGLang logs a request up to three times. `request.received` has the prompt that the model saw."""

_KEPT_AT_EACH_END = 1024
"""Under --log-requests-level 2, SGLang replaces the middle of a longer text or list with "..."."""

_SHORTENED = "the log has shortened it. Log with --log-requests-level 3."
_NO_PROMPT = "the log lacks its prompt. Log with --log-requests-level 3."


def is_log(path: Path, options: ReadOptions) -> bool:
    """Recognise a request log by its content, whatever the file is called."""
    for line in islice(read_lines(path, options.encoding), _LINES_SEARCHED):
        entry = _JSON_ENTRY.match(line)
        if (entry and '"obj"' in entry[1]) or _TEXT_ENTRY.match(line):
            return True
    return False


def logged_requests(path: Path, options: ReadOptions) -> Iterator[NumberedRecord]:
    """Yield each logged prompt once, by reading only the best kind of event that the log has."""
    events = {entry.get("event") for _, entry in _entries(path, options) if "obj" in entry}
    wanted = next((event for event in _EVENTS_BY_PREFERENCE if event in events), None)
    answers = dict(_answers(path, options)) if options.with_answers else {}
    for number, entry in _entries(path, options):
        if not entry:
            yield number, UnusableRecord("the line is not a complete entry of a request.")
        elif entry.get("event") == wanted and isinstance(request := entry.get("obj"), dict):
            yield from ((number, record) for record in _records(request, answers))


def _answers(path: Path, options: ReadOptions) -> Iterator[tuple[str, Sequence[int]]]:
    """Yield the id and the answer's tokens of each request whose whole answer is in the log."""
    for _, entry in _entries(path, options):
        match entry:
            case {
                "rid": str(request_id),
                "out": {"output_ids": list(tokens), "meta_info": {"completion_tokens": count}},
            } if len(tokens) == count and all(type(token) is int for token in tokens):
                yield request_id, array("q", tokens)  # An array takes a fifth of a list's memory.


def _entries(path: Path, options: ReadOptions) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield the JSON entry of each line that is not blank, or an empty one if it has none."""
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if not line.strip():
            continue
        if _TEXT_ENTRY.match(line):
            message = "this log is not JSON. Add --log-requests-format json."
            raise error_at_line(path, number, message)
        match = _JSON_ENTRY.match(line)
        try:
            entry = json.loads(match[1]) if match else {}
        except ValueError:  # A server that is killed can leave half a line.
            entry = {}
        yield number, entry


def _records(request: dict[str, object], answers: Mapping[str, Sequence[int]]) -> Iterator[object]:
    """Yield each prompt of a request in the layout of an OpenAI batch file: {"body": ...}."""
    is_openai_request = "messages" in request or "prompt" in request
    if is_openai_request:
        yield UnusableRecord(_SHORTENED) if _is_shortened(request) else {"body": request}
    elif str(request.get("rid")).startswith("HEALTH_CHECK"):
        yield UnusableRecord("it is a health check.")
    elif any(request.get(f"{kind}_data") for kind in ("image", "audio", "video")):
        yield UnusableRecord(NOT_TEXT)
    else:
        prompts = _as_batch(request.get("input_ids") or request.get("text"))
        request_ids = _as_batch(request.get("rid"))
        for index, prompt in enumerate(prompts):
            if not prompt:
                yield UnusableRecord(_NO_PROMPT)
            elif _is_shortened(prompt):
                yield UnusableRecord(_SHORTENED)
            else:
                # A batch has an id for each prompt, unless each is answered several times.
                request_id = request_ids[index] if len(request_ids) == len(prompts) else None
                answer = list(answers.get(str(request_id), ()))
                yield {"body": {"prompt": prompt}, LOGGED_TOKENS: answer}


def _as_batch(prompts: object) -> list[object]:
    """`/generate` takes a text, a list of token ids, or a batch of either."""
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        return prompts
    return [prompts]


def _is_shortened(value: object) -> bool:
    kept = _KEPT_AT_EACH_END
    if isinstance(value, dict):
        return any(map(_is_shortened, value.values()))
    if isinstance(value, list):
        return value[kept:-kept] == ["..."] or any(map(_is_shortened, value))
    return isinstance(value, str) and value[kept:-kept] == "..."

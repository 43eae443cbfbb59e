"""One record (a string, a row, OpenAI messages or ShareGPT) to one conversation."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from sglang_lilicorr.data.messages import (
    ARGUMENTS,
    EMPTY,
    NOT_TEXT,
    RAW,
    BadRecord,
    Conversation,
    Unusable,
    fold,
    is_message,
    member,
    text_of,
    to_messages,
    to_tools,
)

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_TEXT_FIELDS = ("prompt", "prompts", "instruction", "question", "problem", "query", "text", "input")
_TURNS = ("turns",)  # Spec-Bench and MT-Bench: the user's turns, without answers.
_PREFERRED = ("chosen_messages",)  # Of a preference pair. Its conversations share their prompt.
_MEDIA_TAGS = {"images": "<image>", "videos": "<video>", "audios": "<audio>"}
"""A field that lists files, and the tag that marks their places in the text."""
_SYSTEM_FIELDS = ("system", "system_prompt", "system prompt", "instructions")
_TEMPLATED = re.compile(
    r"\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|<(s|bos|start_of_turn)>|\[INST\]|\[gMASK\]|\]~!b\[)"
)
"""How the chat templates of the common families begin."""


def prompt_fields(names: Iterable[object], field: str | None) -> list[str]:
    """Those of `names`, folded, that may hold the prompt. A conversation outranks plain text."""
    folded = [fold(name) for name in names]
    if field is not None:
        return [name for name in folded if name == fold(field)]
    if "instruction" in folded:  # Alpaca: the input belongs to the instruction.
        folded = [name for name in folded if name != "input"]
    ranked = (_CHAT_FIELDS, _TEXT_FIELDS, _TURNS, _PREFERRED)
    kinds = ([name for name in folded if name in kind] for kind in ranked)
    return next(filter(None, kinds), [])


def choose_field(names: list[Any], field: str | None) -> str:
    found = prompt_fields(names, field)
    if len(found) > 1:
        fix = "Rename one" if len(set(found)) == 1 else "Choose one with --prompt-field"
        raise BadRecord(f"the prompt could be in {' or '.join(map(repr, found))}. {fix}.")
    if not found:
        raise BadRecord(
            f"there is no field {field or 'prompt'!r} among {', '.join(map(repr, names))}. "
            "Name the one that holds the prompt with --prompt-field."
        )
    return found[0]


def category_of(record: object) -> str | None:
    category = member(record, "category") if isinstance(record, Mapping) else None
    return None if category is None else fold(category)


def to_conversation(record: object, field: str | None, unused: dict[str, None]) -> Conversation:
    """`unused` gains the names of the record's other fields."""
    if isinstance(record, Unusable):
        raise record
    if not isinstance(record, Mapping):
        return _prompt(record)
    body = member(record, "body")  # Of a request in a batch file or a log.
    is_request = isinstance(body, Mapping) and not prompt_fields(record, field)
    record = body if isinstance(body, Mapping) and is_request else record
    filled = [key for key, value in record.items() if value not in (None, "")]
    if not record or (prompt_fields(record, field) and not prompt_fields(filled, field)):
        raise Unusable(EMPTY)
    name = choose_field(filled if prompt_fields(filled, field) else list(record), field)
    values = {fold(key): record[key] for key in filled}
    value = values.pop(name)
    if name in _TURNS and isinstance(value, list) and not any(map(is_message, value)):
        value = value[0] if value else ""
    turns = _raw(value) if is_request and name == "prompt" else _prompt(value)
    if turns[0]["role"] != RAW:
        _add_others(turns, name, values)
    tags = [tag for key, tag in _MEDIA_TAGS.items() if values.get(key)]
    if any(tag in turn["content"] for tag in tags for turn in turns):
        raise Unusable(NOT_TEXT)
    unused.update(dict.fromkeys(key for key in values if key != "category"))
    return turns


def _prompt(value: object) -> Conversation:
    if value is None:
        raise Unusable(EMPTY)
    return _raw(value) if isinstance(value, str) and _TEMPLATED.match(value) else to_messages(value)


def _raw(value: object) -> Conversation:
    is_ids = isinstance(value, list) and all(isinstance(token, int) for token in value)
    if not (value if is_ids else text_of(value)):
        raise Unusable(EMPTY)
    return [{"role": RAW, "content": value}]


def _is_history(value: object) -> bool:
    """Alpaca's earlier turns: pairs of a question and its answer."""
    return isinstance(value, list) and all(
        isinstance(pair, list) and [*map(type, pair)] == [str, str] for pair in value
    )


def _add_others(turns: Conversation, name: str, values: dict[str, Any]) -> None:
    """It takes from `values` those that belong in the prompt."""
    if name not in _CHAT_FIELDS:
        if name == "instruction" and (extra := text_of(values.pop("input", ""))):
            turns[-1]["content"] += f"\n\n{extra}"
        if isinstance(values.get("context"), str) and (context := text_of(values.pop("context"))):
            turns[-1]["content"] = f"{context}\n\n{turns[-1]['content']}"
        if len(turns) == 1 and _is_history(values.get("history")):
            turns[:0] = [
                {"role": role, "content": text_of(text)}
                for exchange in values.pop("history")
                for role, text in zip(("user", "assistant"), exchange, strict=True)
            ]
    key = next((key for key in _SYSTEM_FIELDS if key in values), None)
    if key and turns[0]["role"] != "system" and (system := text_of(values.pop(key))):
        turns.insert(0, {"role": "system", "content": system})
    arguments = {}
    if (tools := values.pop("tools", None)) and (choice := values.pop("tool_choice", 0)) != "none":
        chosen = choice.get("function", {}).get("name") if isinstance(choice, Mapping) else None
        if offered := [x for x in to_tools(tools) if chosen in (None, x["function"].get("name"))]:
            arguments["tools"] = offered
    if "reasoning_effort" in values:
        arguments["reasoning_effort"] = values.pop("reasoning_effort")
    if isinstance(values.get("chat_template_kwargs"), Mapping):
        arguments |= values.pop("chat_template_kwargs")
    if arguments:
        turns.insert(0, {"role": ARGUMENTS, "content": arguments})

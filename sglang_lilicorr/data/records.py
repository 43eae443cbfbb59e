"""Converts one record of any layout to a conversation.

A record is a text, a list of messages, or a mapping such as a table's row or an OpenAI request.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeGuard

from sglang_lilicorr.data.messages import (
    ARGUMENTS,
    EMPTY,
    NOT_TEXT,
    RAW,
    BadRecord,
    Conversation,
    Message,
    UnusableRecord,
    fold,
    get_field,
    is_message,
    text_of,
    to_messages,
    to_tools,
)

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_TEXT_FIELDS = ("prompt", "prompts", "instruction", "question", "problem", "query", "text", "input")
_TURNS_FIELD = "turns"
"""Spec-Bench and MT-Bench list the user's turns here, without answers."""
_CHOSEN_FIELD = "chosen_messages"
"""The two conversations of a preference pair share their prompt, so one of them is enough."""
_PROMPT_FIELDS_BY_RANK = (_CHAT_FIELDS, _TEXT_FIELDS, (_TURNS_FIELD,), (_CHOSEN_FIELD,))
_SYSTEM_FIELDS = ("system", "system_prompt", "system prompt", "instructions")
_MEDIA_TAGS = {"images": "<image>", "videos": "<video>", "audios": "<audio>"}
"""Maps a field that lists media files to the tag that marks their places in the text."""
_TEMPLATE_START = re.compile(
    r"\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|<(s|bos|start_of_turn)>|\[INST\]|\[gMASK\]|\]~!b\[)"
)
"""Matches the start of a text that a common chat template has already been applied to."""

_Fields = dict[str, object]
"""A record's filled fields by folded name. Each is removed once it has gone into the prompt."""


def prompt_fields(names: Iterable[object], field: str | None) -> list[str]:
    """Return the folded names that could hold the prompt. More than one means an ambiguity.

    Unless the user has named a `field`, only names of the best rank that is present count.
    """
    folded = [fold(name) for name in names]
    if field is not None:
        return [name for name in folded if name == fold(field)]
    if "instruction" in folded:  # In Alpaca's layout, the input is a part of the instruction.
        folded = [name for name in folded if name != "input"]
    for rank in _PROMPT_FIELDS_BY_RANK:
        if found := [name for name in folded if name in rank]:
            return found
    return []


def choose_field(names: Sequence[object], field: str | None) -> str:
    """Return the one folded name that holds the prompt, or say why there is not exactly one."""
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
    category = get_field(record, "category") if isinstance(record, Mapping) else None
    return None if category is None else fold(category)


def to_conversation(record: object, field: str | None) -> tuple[Conversation, list[str]]:
    """Return the record's prompt, and the names of the fields that had no part in it."""
    if isinstance(record, UnusableRecord):  # A reader yields this to have the record counted.
        raise record
    if not isinstance(record, Mapping):
        return _to_prompt(record), []
    # A batch file or a log has each request under `body`.
    body = get_field(record, "body")
    if isinstance(body, Mapping) and not prompt_fields(record, field):
        return _from_mapping(body, field, is_request=True)
    return _from_mapping(record, field, is_request=False)


def _from_mapping(
    record: Mapping[str, object], field: str | None, is_request: bool
) -> tuple[Conversation, list[str]]:
    filled = [key for key, value in record.items() if value not in (None, "")]
    has_prompt = bool(prompt_fields(filled, field))
    if not has_prompt and (not record or prompt_fields(record, field)):
        raise UnusableRecord(EMPTY)
    # Without a prompt field this raises, and its message should list the empty fields too.
    name = choose_field(filled if has_prompt else list(record), field)
    fields = {fold(key): record[key] for key in filled}
    value = fields.pop(name)
    if name == _TURNS_FIELD and isinstance(value, list) and not any(map(is_message, value)):
        value = value[0] if value else ""  # Later turns would need the answers to earlier ones.

    is_completion = is_request and name == "prompt"
    turns = _to_raw_prompt(value) if is_completion else _to_prompt(value)
    if turns[0]["role"] != RAW:
        if name not in _CHAT_FIELDS:
            _add_instruction_fields(turns, name, fields)
        _add_system_message(turns, fields)
        _add_template_arguments(turns, fields)
    _refuse_media(turns, fields)
    return turns, [key for key in fields if key != "category"]


def _to_prompt(value: object) -> Conversation:
    if value is None:
        raise UnusableRecord(EMPTY)
    if isinstance(value, str) and _TEMPLATE_START.match(value):
        return _to_raw_prompt(value)
    return to_messages(value)


def _to_raw_prompt(value: object) -> Conversation:
    is_token_ids = isinstance(value, list) and all(isinstance(token, int) for token in value)
    content = value if is_token_ids else text_of(value)
    if not content:
        raise UnusableRecord(EMPTY)
    return [{"role": RAW, "content": value}]  # A raw prompt keeps its outer whitespace.


def _add_instruction_fields(turns: Conversation, name: str, fields: _Fields) -> None:
    """Add what instruction data sets keep beside the prompt: its input, context and history."""
    question = turns[-1]
    if name == "instruction" and (extra := text_of(fields.pop("input", ""))):
        question["content"] += f"\n\n{extra}"
    if isinstance(fields.get("context"), str) and (context := text_of(fields.pop("context"))):
        question["content"] = f"{context}\n\n{question['content']}"
    history = fields.get("history")
    if len(turns) == 1 and _is_history(history):
        del fields["history"]
        turns[:0] = [
            {"role": role, "content": text_of(text)}
            for exchange in history
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]


def _is_history(value: object) -> TypeGuard[list[list[str]]]:
    """Recognise Alpaca's earlier turns, which are pairs of a question and its answer."""
    return isinstance(value, list) and all(
        isinstance(pair, list) and [type(text) for text in pair] == [str, str] for pair in value
    )


def _add_system_message(turns: Conversation, fields: _Fields) -> None:
    key = next((key for key in _SYSTEM_FIELDS if key in fields), None)
    if key is None or turns[0]["role"] == "system":
        return
    if text := text_of(fields.pop(key)):
        turns.insert(0, {"role": "system", "content": text})


def _add_template_arguments(turns: Conversation, fields: _Fields) -> None:
    """Add the fields of an OpenAI request that a server passes to the chat template."""
    arguments: dict[str, object] = {}
    if tools := _offered_tools(fields):
        arguments["tools"] = tools
    if "reasoning_effort" in fields:
        arguments["reasoning_effort"] = fields.pop("reasoning_effort")
    if isinstance(keywords := fields.get("chat_template_kwargs"), Mapping):
        del fields["chat_template_kwargs"]
        arguments.update(keywords)
    if arguments:
        turns.insert(0, {"role": ARGUMENTS, "content": arguments})


def _offered_tools(fields: _Fields) -> list[Message]:
    """Return the tools that the model is shown: all, none, or the one that `tool_choice` names."""
    if not (tools := fields.pop("tools", None)):
        return []
    choice = fields.pop("tool_choice", None)
    if choice == "none":
        return []
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping | None):
        raise BadRecord(
            f'the function in tool_choice must be {{"name": ...}}, not {function!r:.60}.'
        )
    chosen = function.get("name") if function else None
    return [tool for tool in to_tools(tools) if chosen in (None, tool["function"].get("name"))]


def _refuse_media(turns: Conversation, fields: _Fields) -> None:
    tags = [tag for key, tag in _MEDIA_TAGS.items() if fields.get(key)]
    if any(tag in turn["content"] for tag in tags for turn in turns):
        raise UnusableRecord(NOT_TEXT)

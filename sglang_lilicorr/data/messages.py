"""Converts OpenAI or ShareGPT messages to the form that a server hands to the chat template."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sglang_lilicorr.sglang_version import added_to_tools

Message = dict[str, Any]
"""A JSON object with a `role` and a `content`, whose type depends on the role."""
Conversation = list[Message]
"""The messages of one prompt. Besides a chat's usual roles, it may use the three below."""
ARGUMENTS = "template arguments"
"""The role of a first message that holds keyword arguments for the chat template, like `tools`."""
RAW = "raw"
"""The role of a lone message whose text or token ids are the whole prompt, with no template."""
ANSWER = "given answer"
"""The role of a last message that holds the source's own answer. Only training asks for it."""

EMPTY = "the prompt is empty."
NOT_TEXT = "a message has a part that is not text."

_FUNCTION_CALL = "function_call"
"""ShareGPT's role for an assistant's turn whose text is its tool calls, as JSON."""
_REASONING_AND_CALLS = re.compile(
    r"(?:<think>(?P<reasoning>.*?)</think>)?\s*(?P<calls>.*)", flags=re.DOTALL
)
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", _FUNCTION_CALL), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_COPIED_FIELDS = ("tool_call_id", "name", "reasoning_content")


class BadRecord(Exception):
    """Says what is wrong with a record and how to fix it. The reader adds the file and the line."""


class UnusableRecord(BadRecord):
    """Marks a well-formed record that has no usable prompt. It is left out and counted."""


def fold(name: object) -> str:
    """Normalise a name, so that case, outer spaces and Unicode form do not matter."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def get_field(record: Mapping[str, object], *names: str) -> object:
    """Return the value of the first key that folds to one of `names`, or None."""
    return next((value for key, value in record.items() if fold(key) in names), None)


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and any(fold(key) in ("role", "from") for key in value)


def to_messages(value: object) -> Conversation:
    """Convert a text or a list of messages to a conversation that awaits the target's answer."""
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(map(is_message, value)):
        raise BadRecord(f"a prompt must be text or a list of messages, not {value!r:.60}.")
    roles = [_role(message) for message in value]
    if "user" not in roles:
        raise UnusableRecord("the conversation has no user message." if roles else EMPTY)
    turns = [_to_message(roles[index], value[index]) for index in range(_prompt_length(roles))]
    if turns[-1]["role"] == "user" and not turns[-1]["content"]:
        raise UnusableRecord(EMPTY)
    return turns


def last_answer(messages: list[Message]) -> Message | None:
    """Return the assistant's message that `to_messages` cuts off, if there is one."""
    roles = [_role(message) for message in messages]
    end = _prompt_length(roles)
    if roles[end : end + 1] != ["assistant"]:
        return None
    answer = _to_message("assistant", messages[end])
    return answer if answer["content"] or "tool_calls" in answer else None


def _prompt_length(roles: list[str]) -> int:
    """Count the messages up to the last question or tool result."""
    return max((n for n, role in enumerate(roles, 1) if role in ("user", "tool")), default=0)


def to_tools(value: object) -> list[Message]:
    """Convert tool definitions, adding the keys that SGLang adds, since a template prints them."""
    with suppress(ValueError):
        value = _parse_if_text(value)
    if not isinstance(value, list) or not all(isinstance(tool, Mapping) for tool in value):
        raise BadRecord(f"tools must be a list of functions, not {value!r:.60}.")
    return [_to_tool(tool) for tool in value]


def text_of(content: object) -> str:
    """Return the text of a message's content, which is a string or a list of parts."""
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        return " ".join(map(_text_of_part, content))
    if not isinstance(content, str):
        raise BadRecord(f"expected text, not {content!r:.60}. Put it in quotes.")
    try:
        content.encode()
    except UnicodeEncodeError:
        raise BadRecord("the text holds half of a surrogate pair. Remove it.") from None
    return content.replace("\r\n", "\n").strip()


def _text_of_part(part: Mapping[str, object]) -> str:
    # OpenAI has a part's text under `text`, and LLaMA-Factory has it under `value`.
    text = part.get("text")
    if text is None and part.get("type") == "text":
        text = part.get("value")
    if text is None:
        raise UnusableRecord(NOT_TEXT)
    return text_of(text)


def _role(message: Mapping[str, object]) -> str:
    role = get_field(message, "role", "from")
    if fold(role) not in _ROLES:
        raise BadRecord(f"the role {role!r} is unknown. Use system, user, assistant or tool.")
    return _ROLES[fold(role)]


def _to_message(role: str, given: Mapping[str, object]) -> Message:
    if role == "assistant":
        given = _in_openai_form(given)
    content = get_field(given, "content", "value") or ""
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": text_of(content)}
    for key in _COPIED_FIELDS:
        if value := get_field(given, key):
            message[key] = value
    if calls := get_field(given, "tool_calls"):
        if not isinstance(calls, list):
            raise BadRecord(f"tool_calls must be a list, not {calls!r:.60}.")
        message["tool_calls"] = [_to_tool_call(call) for call in calls]
    return message


def _in_openai_form(given: Mapping[str, object]) -> Mapping[str, object]:
    """Move an assistant's reasoning and tool calls out of its content, into their own fields."""
    content = get_field(given, "content", "value")
    reasoning: list[object] = []
    calls: list[object] = []
    if fold(get_field(given, "role", "from")) == _FUNCTION_CALL:
        if isinstance(content, str) and (match := _REASONING_AND_CALLS.match(content.strip())):
            reasoning.append(match["reasoning"] or "")
            content = match["calls"].removeprefix("<tool_call>").removesuffix("</tool_call>")
        calls += _as_call_list(content)
        content = ""
    elif isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        for part in content:
            if part.get("type") == "reasoning":
                reasoning.append(part.get("value") or part.get("text") or "")
            elif part.get("type") == "tool_call":
                calls += _as_call_list(part.get("value"))
        content = [part for part in content if part.get("type") not in ("reasoning", "tool_call")]
    # OpenAI's API had this field before it had `tool_calls`.
    if call := get_field(given, "function_call"):
        calls += _as_call_list(call)

    message = {fold(key): value for key, value in given.items() if fold(key) != "value"}
    message["content"] = content
    if reasoning_text := " ".join(map(text_of, reasoning)):
        message["reasoning_content"] = reasoning_text
    if calls:
        message["tool_calls"] = calls
    return message


def _as_call_list(value: object) -> list[object]:
    """Accept a single call or a list of calls, either of which may be written as JSON."""
    try:
        value = _parse_if_text(value)
    except ValueError:
        raise UnusableRecord("a tool call is not JSON, so a server refuses it.") from None
    return value if isinstance(value, list) else [value]


def _to_tool(tool: Mapping[str, object]) -> Message:
    given = tool.get("function", tool)
    if not isinstance(given, Mapping):
        raise BadRecord(f"a tool's function must be an object, not {given!r:.60}.")
    function = {key: value for key, value in given.items() if key != "type" and value is not None}
    function.setdefault("description", None)
    function.setdefault("parameters", None)
    return {"type": "function", "function": function, **added_to_tools()}


def _to_tool_call(call: object) -> Message:
    given = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(given, Mapping):
        raise BadRecord(f"a tool call must name a function, not {call!r:.60}.")
    try:
        arguments = _parse_if_text(given.get("arguments") or {})
    except ValueError:
        reason = "a tool call's arguments are not JSON, so a server refuses it."
        raise UnusableRecord(reason) from None
    function = {"name": given.get("name"), "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


def _parse_if_text(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value

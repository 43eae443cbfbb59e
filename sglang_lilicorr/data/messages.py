"""OpenAI or ShareGPT messages, as a server hands them to the chat template."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sglang_lilicorr.host.compat.versions import added_to_tools

Message = dict[str, Any]
Conversation = list[Message]
"""Besides the chat's own roles, there are the next two."""
ARGUMENTS = "template arguments"
"""It stands first. Its content, such as `tools`, goes to the chat template."""
RAW = "raw"
"""It stands alone. Its content, text or token ids, is the whole prompt."""

_CALLER = "function_call"
"""ShareGPT's role for an assistant's turn whose text is its tool calls, as JSON."""
_THOUGHT_AND_CALLS = re.compile(
    r"(?:<think>(?P<thought>.*?)</think>)?\s*(?P<calls>.*)", flags=re.DOTALL
)
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", _CALLER), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_BESIDE_CONTENT = ("tool_call_id", "name", "reasoning_content")
EMPTY = "the prompt is empty."
NOT_TEXT = "a message has a part that is not text."


class BadRecord(Exception):
    """Says what is wrong and how to mend it. The caller adds where."""


class Unusable(BadRecord):
    """The record is sound, but no prompt for us. It is left out and counted."""


def fold(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def member(message: Mapping[str, object], *names: str) -> object:
    return next((value for key, value in message.items() if fold(key) in names), None)


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and bool({"role", "from"} & {fold(key) for key in value})


def to_messages(value: object) -> Conversation:
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(map(is_message, value)):
        raise BadRecord(f"a prompt must be text or a list of messages, not {value!r:.60}.")
    roles = [_role(message) for message in value]
    if "user" not in roles:
        raise Unusable("the conversation has no user message." if roles else EMPTY)
    # What follows the last question or result is another model's answer. The target writes its own.
    end = 1 + max(index for index, role in enumerate(roles) if role in ("user", "tool"))
    turns = list(map(_message, roles[:end], value))
    if turns[-1]["role"] == "user" and not turns[-1]["content"]:
        raise Unusable(EMPTY)
    return turns


def to_tools(value: object) -> list[Message]:
    """With the keys that SGLang adds, since a template prints them."""
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(tool, Mapping) for tool in value):
        raise BadRecord(f"tools must be a list of functions, not {value!r:.60}.")
    tools = []
    for tool in value:
        if not isinstance(function := tool.get("function", tool), Mapping):
            raise BadRecord(f"a tool's function must be an object, not {function!r:.60}.")
        own = {key: x for key, x in function.items() if key != "type" and x is not None}
        own |= {key: None for key in ("description", "parameters") if key not in own}
        tools.append({"type": "function", "function": own, **added_to_tools()})
    return tools


def text_of(content: object) -> str:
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
    """OpenAI has a part's text under `text`, and LLaMA-Factory has it under `value`."""
    text = part.get("text")
    if text is None and part.get("type") == "text":
        text = part.get("value")
    if text is None:
        raise Unusable(NOT_TEXT)
    return text_of(text)


def _role(message: Mapping[str, object]) -> str:
    role = member(message, "role", "from")
    if fold(role) not in _ROLES:
        raise BadRecord(f"the role {role!r} is unknown. Use system, user, assistant or tool.")
    return _ROLES[fold(role)]


def _message(role: str, given: Mapping[str, object]) -> Message:
    if role == "assistant":
        given = _in_openai_form(given)
    content = member(given, "content", "value") or ""
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role, "content": text_of(content)}
    message |= {key: value for key in _BESIDE_CONTENT if (value := member(given, key))}
    if calls := member(given, "tool_calls"):
        if not isinstance(calls, list):
            raise BadRecord(f"tool_calls must be a list, not {calls!r:.60}.")
        message["tool_calls"] = list(map(_call, calls))
    return message


def _in_openai_form(given: Mapping[str, object]) -> Mapping[str, object]:
    """An assistant's turn, with its reasoning and its tool calls moved out of its content."""
    content = member(given, "content", "value")
    thoughts: list[object] = []
    calls: list[object] = []
    if fold(member(given, "role", "from")) == _CALLER:
        if isinstance(content, str) and (split := _THOUGHT_AND_CALLS.match(content.strip())):
            thoughts.append(split["thought"] or "")
            content = split["calls"].removeprefix("<tool_call>").removesuffix("</tool_call>")
        calls += _listed_calls(content)
        content = ""
    elif isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        for part in content:
            if part.get("type") == "reasoning":
                thoughts.append(part.get("value") or part.get("text") or "")
            elif part.get("type") == "tool_call":
                calls += _listed_calls(part.get("value"))
        content = [part for part in content if part.get("type") not in ("reasoning", "tool_call")]
    if call := member(given, "function_call"):  # OpenAI's form before `tool_calls`.
        calls += _listed_calls(call)
    moved = {"reasoning_content": " ".join(map(text_of, thoughts)), "tool_calls": calls}
    kept = {fold(key): value for key, value in given.items() if fold(key) != "value"}
    return kept | {"content": content} | {key: value for key, value in moved.items() if value}


def _listed_calls(value: object) -> list[object]:
    """One call or a list of them, either of which may be written as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise Unusable("a tool call is not JSON, so a server refuses it.") from None
    return value if isinstance(value, list) else [value]


def _call(call: object) -> Message:
    if not isinstance(call, Mapping) or not isinstance(own := call.get("function", call), Mapping):
        raise BadRecord(f"a tool call must name a function, not {call!r:.60}.")
    arguments = own.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise Unusable("a tool call's arguments are not JSON, so a server refuses it.") from None
    function = {"name": own.get("name"), "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}

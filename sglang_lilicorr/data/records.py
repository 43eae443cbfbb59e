"""One record (a string, a row, OpenAI messages or ShareGPT) to one conversation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

Conversation = list[dict[str, str]]

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_TEXT_FIELDS = ("prompt", "prompts", "instruction", "question", "problem", "query", "text", "input")
_TURNS = ("turns",)  # Spec-Bench and MT-Bench: the user's turns, without answers.
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    "tool": "tool",
}
_EMPTY = "the prompt is empty. Fill it in, or remove the record."


class BadRecord(Exception):
    """Says what is wrong and how to mend it. The caller adds where."""


def fold(name: object) -> str:
    return str(name).strip().casefold()


def prompt_fields(names: Iterable[object], field: str | None) -> list[str]:
    """Those of `names`, folded, that may hold the prompt. A conversation outranks plain text."""
    folded = [fold(name) for name in names]
    if field is not None:
        return [name for name in folded if name == fold(field)]
    if "instruction" in folded:  # Alpaca: the input belongs to the instruction.
        folded = [name for name in folded if name != "input"]
    kinds = ([n for n in folded if n in kind] for kind in (_CHAT_FIELDS, _TEXT_FIELDS, _TURNS))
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


def category_of(record: Any) -> str | None:
    category = _member(record, "category") if isinstance(record, Mapping) else None
    return None if category is None else fold(category)


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and bool({"role", "from"} & {fold(key) for key in value})


def to_conversation(record: Any, field: str | None) -> Conversation:
    if not isinstance(record, Mapping):
        return _turns(record)
    filled = [key for key, value in record.items() if value is not None]
    if not record or (prompt_fields(record, field) and not prompt_fields(filled, field)):
        raise BadRecord(_EMPTY)
    name = choose_field(filled if prompt_fields(filled, field) else list(record), field)
    values = {fold(key): value for key, value in record.items() if value is not None}
    value = values[name]
    if name in _TURNS and isinstance(value, list) and not any(map(is_message, value)):
        value = value[0] if value else ""
    turns = _turns(value)
    if name == "instruction" and (extra := _text(values.get("input", ""))):
        turns[-1]["content"] += f"\n\n{extra}"
    if turns[0]["role"] != "system" and (system := _text(values.get("system", ""))):
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _turns(value: Any) -> Conversation:
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(map(is_message, value)):
        raise BadRecord(f"a prompt must be text or a list of messages, not {value!r:.60}.")
    roles = [_role(message) for message in value]
    if "user" not in roles:
        raise BadRecord("the conversation has no user message. Add one, or remove the record.")
    # What follows the last user turn is another model's answer, and the target writes its own.
    end = len(roles) - roles[::-1].index("user")
    turns = [
        {"role": role, "content": _text(_member(message, "content", "value") or "")}
        for role, message in zip(roles[:end], value, strict=False)
    ]
    if not turns[-1]["content"]:
        raise BadRecord(_EMPTY)
    return turns


def _role(message: Mapping[str, Any]) -> str:
    role = _member(message, "role", "from")
    if fold(role) not in _ROLES:
        raise BadRecord(f"the role {role!r} is unknown. Use system, user, assistant or tool.")
    return _ROLES[fold(role)]


def _member(message: Mapping[str, Any], *names: str) -> Any:
    return next((value for key, value in message.items() if fold(key) in names), None)


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        if any(part.get("text") is None for part in content):
            raise BadRecord("a message has a part that is not text. Remove images and audio.")
        return "\n".join(_text(part["text"]) for part in content)
    if not isinstance(content, str):
        raise BadRecord(f"expected text, not {content!r:.60}. Put it in quotes.")
    try:
        content.encode()
    except UnicodeEncodeError:
        raise BadRecord("the text holds half of a surrogate pair. Remove it.") from None
    return content.replace("\r\n", "\n").strip()

"""Finds the answer that a record holds beside its prompt, so that training can use it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from sglang_lilicorr.data.messages import (
    ANSWER,
    BadRecord,
    Conversation,
    Message,
    fold,
    is_message,
    last_answer,
    text_of,
)
from sglang_lilicorr.data.records import prompt_fields

_ANSWER_FIELDS = ("response", "output", "completion", "solution", "answer")
"""The first of these that holds text is the answer. A worked solution outranks a bare result."""
LOGGED_TOKENS = "logged answer tokens"
"""The reader of request logs puts an answer's token ids into this field."""

GivenAnswer = Message | list[int]
"""An assistant's message, or token ids."""


def answer_in(record: object, field: str | None) -> tuple[GivenAnswer | None, str | None]:
    """Return the record's answer, and the name of its field if it has one to itself.

    A broken answer counts as none, since the target can write one in its place.
    """
    fields = {fold(key): record[key] for key in record} if isinstance(record, Mapping) else {}
    if LOGGED_TOKENS in fields:
        return fields[LOGGED_TOKENS], None
    prompt_names = prompt_fields(fields, field)
    with suppress(BadRecord):
        for value in [record, *(fields[name] for name in prompt_names)]:
            messages = value if isinstance(value, list) else []
            if all(map(is_message, messages)) and (message := last_answer(messages)):
                return message, None
        for name in _ANSWER_FIELDS:
            text = fields.get(name)
            if name not in prompt_names and isinstance(text, str) and text_of(text):
                return {"role": "assistant", "content": text_of(text)}, name
    return None, None


def split_answer(conversation: Conversation) -> tuple[Conversation, GivenAnswer | None]:
    """Part a conversation that was read `with_answers` into its prompt and its answer."""
    if conversation[-1]["role"] == ANSWER:
        return conversation[:-1], conversation[-1]["content"]
    return conversation, None

"""A conversation as the target reads it."""

from typing import Any

from jinja2 import TemplateError

from sglang_lilicorr.data.records import Conversation
from sglang_lilicorr.errors import LiLiCorrError


def encode(tokenizer: Any, messages: Conversation) -> list[int]:
    """The tokens that a server would prefill for this conversation."""
    if not tokenizer.chat_template:
        return list(tokenizer.encode("\n\n".join(m["content"] for m in messages)))
    return list(tokenizer.encode(render(tokenizer, messages), add_special_tokens=False))


def render(tokenizer: Any, messages: Conversation) -> str:
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise LiLiCorrError(
            f"The target's chat template refuses the prompt {messages!r:.200} ({error}). "
            "Change or remove that prompt."
        ) from None
    return str(text)

"""Turns a conversation into the text and the tokens that the target reads."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from jinja2 import TemplateError

from sglang_lilicorr.checkpoint.hub import HubModel
from sglang_lilicorr.checkpoint.pretrained import pretrained_arguments
from sglang_lilicorr.data.given_answers import GivenAnswer
from sglang_lilicorr.data.messages import ARGUMENTS, RAW, Conversation
from sglang_lilicorr.errors import LiLiCorrError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(model_path: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer  # This takes seconds to import.

    source = HubModel(model_path).loadable(with_weights=False)
    try:
        # Mistral's own tokenizer backend lacks chat templates and added tokens.
        return AutoTokenizer.from_pretrained(
            **pretrained_arguments(source, trust_remote_code), mistral_format=False
        )
    except (OSError, ValueError) as error:
        raise LiLiCorrError(
            f"Cannot load a tokenizer from {model_path}. Give --model-path a model folder or a "
            f"Hub id. transformers says: {error}"
        ) from None


def encode(tokenizer: PreTrainedTokenizerBase, messages: Conversation) -> list[int]:
    """Return the tokens that a server would prefill for this conversation."""
    if messages[0]["role"] == RAW:
        return _encode_raw(tokenizer, messages[0]["content"])
    if not tokenizer.chat_template:
        texts = (message["content"] for message in messages if message["role"] != ARGUMENTS)
        return list(tokenizer.encode("\n\n".join(texts)))
    return list(tokenizer.encode(render(tokenizer, messages), add_special_tokens=False))


def encode_answer(
    tokenizer: PreTrainedTokenizerBase, prompt: Conversation, answer: GivenAnswer
) -> list[int]:
    """Return the tokens that the target would write to give `answer` to `prompt`."""
    if isinstance(answer, list):
        # Ids outside the vocabulary are another model's, so the target writes an answer instead.
        return answer if 0 <= min(answer) <= max(answer) < len(tokenizer) else []
    text = answer["content"] + (tokenizer.eos_token or "")
    if prompt[0]["role"] != RAW and tokenizer.chat_template:
        # Only the template knows how to write reasoning, tool calls and the end of a turn.
        opening = render(tokenizer, prompt)
        with suppress(LiLiCorrError):
            whole = render(tokenizer, [*prompt, answer], awaits_answer=False)
            if whole.startswith(opening):
                text = whole.removeprefix(opening)
    return list(tokenizer.encode(text, add_special_tokens=False))


def render(
    tokenizer: PreTrainedTokenizerBase, messages: Conversation, awaits_answer: bool = True
) -> str:
    """Apply the chat template, by default up to the point where the assistant starts to answer."""
    arguments = messages[0]["content"] if messages[0]["role"] == ARGUMENTS else {}
    turns = [message for message in messages if message["role"] != ARGUMENTS]
    arguments = {**arguments, "tokenize": False, "add_generation_prompt": awaits_answer}
    try:
        return str(tokenizer.apply_chat_template(turns, **arguments))
    except (TemplateError, TypeError) as error:
        raise LiLiCorrError(
            f"The target's chat template refuses the prompt {turns!r:.200} ({error}). "
            "Change or remove that prompt."
        ) from None


def _encode_raw(tokenizer: PreTrainedTokenizerBase, prompt: str | list[int]) -> list[int]:
    if isinstance(prompt, str):
        # A text that a template has written may already start with the BOS token.
        has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
        return list(tokenizer.encode(prompt, add_special_tokens=not has_bos))
    if not 0 <= min(prompt) <= max(prompt) < len(tokenizer):
        raise LiLiCorrError(
            "A prompt has token ids outside the target's vocabulary. Use a log of this model."
        )
    return prompt

"""Conversations in SGLang's two kinds of session. Each turn must be a plain server's."""

import random
from typing import NamedTuple

from harness.models.agent import question
from harness.soak.chats import STOPS
from harness.soak.speculative import TIE
from harness.soak.traffic import Order, send
from sglang_lilicorr.http_client import local_session


class Conversation(NamedTuple):
    is_streaming: bool
    turns: list[tuple[str, dict]]
    """Each one's text and sampling parameters."""


def random_conversation(rng: random.Random) -> Conversation:
    turns = []
    for _ in range(rng.randint(2, 4)):
        params = {"max_new_tokens": rng.choice([60, rng.randint(0, 6), rng.randint(1, 40)])}
        params |= rng.choice([{}, {}, {"stop": rng.sample(STOPS, 3)}, {"ignore_eos": True}])
        text = f"<|im_start|>user\n{question(rng)}<|im_end|><|im_start|>assistant\n"
        turns.append((text if not turns or rng.random() < 0.8 else " the", params))
    return Conversation(rng.random() < 0.5, turns)


def converse(url: str, conversation: Conversation) -> list[dict]:
    opening = {"capacity_of_str_len": 10_000, "streaming": conversation.is_streaming}
    session = local_session().post(f"{url}/open_session", json=opening, timeout=600).json()
    answers, rid = [], None
    for text, params in conversation.turns:
        body = {"text": text, "sampling_params": {"temperature": 0} | params}
        body |= {"session_params": {"id": session, "rid": rid}, "return_logprob": True}
        answers += send(url, Order(body)).answers
        rid = answers[-1]["meta_info"]["id"]
    local_session().post(f"{url}/close_session", json={"session_id": session}, timeout=600)
    return answers


def difference(ours: list[dict], plain: list[dict]) -> str | None:
    for turn, pair in enumerate(zip(ours, plain, strict=True)):
        mine, right = (
            [one["text"], one["output_ids"], *(one["meta_info"][key] for key in _COUNTS)]
            for one in pair
        )
        if mine != right:
            return f"turn {turn} is {mine}, not {right}"
        # Plain SGLang adds a stray logprob to an empty answer that shares its batch.
        entries = (one["meta_info"]["output_token_logprobs"][: len(right[1])] for one in pair)
        if any(abs(a[0] - b[0]) > 2 * TIE for a, b in zip(*entries, strict=True)):
            return f"turn {turn} has other logprobs"
    return None


_COUNTS = ("prompt_tokens", "completion_tokens", "finish_reason")

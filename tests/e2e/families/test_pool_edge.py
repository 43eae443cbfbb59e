"""At the edge of the KV pool, each kind of target answers at least as far as plain decoding."""

import random

import pytest

from harness import families

POOL = 256


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "page_size"), [("gpt_oss", 16), ("qwen3_5_text", 1)])
def test_no_answer_is_shorter_than_plain_decodings(name, page_size, family):
    """Plain decoding gets furthest at page size 1. At 16, it never admits the longest prompts."""
    rng = random.Random(0)
    prompts = [families.text(rng, POOL - left) for left in (70, 40, 24, 12, 7, 6)]

    def answers(algorithm, page_size):
        flags = f"--max-total-tokens {POOL} --page-size {page_size} --swa-full-tokens-ratio 0.5"
        with family(name).serve(algorithm, flags) as server:
            responses = [server.request(prompt, None, ignore_eos=True) for prompt in prompts]
            server.flush()  # The idle scheduler dies of a leaked slot.
        return [response.json()["output_ids"] if response.ok else None for response in responses]

    plain = answers(None, 1)
    ours = answers("LILICORR", page_size)
    assert plain[0] and plain[-1] is None
    for right, answer in zip(plain, ours, strict=True):
        assert answer is None if right is None else answer[: len(right)] == right

"""At the edge of the KV pool, each kind of target answers at least as far as plain decoding."""

import random

import pytest

from harness.models import families
from harness.oracles import reference

POOL = 256


@pytest.mark.matrix
@pytest.mark.parametrize(("name", "page_size"), [("gpt_oss", 16), ("qwen3_5_text", 1)])
def test_no_answer_is_shorter_than_plain_decodings(name, page_size, family):
    """At best, plain decoding ends 2 tokens before the pool's end, and takes a prompt 7 before it.

    No plain server is asked: some of these requests would wait in its queue for ever.
    """
    rng = random.Random(0)
    flags = f"--max-total-tokens {POOL} --page-size {page_size}"
    with family(name).serve("LILICORR", flags) as server:
        for left in (70, 24, 12, 7):
            prompt = families.text(rng, POOL - left)
            right = reference.greedy(family(name).model, prompt, left - 2).answer
            answer = server.generate(prompt, None, ignore_eos=True)["output_ids"]
            assert len(answer) >= left - 2
            assert answer[: len(right)] == right
        assert server.request(families.text(rng, POOL - 5), 1).status_code == 400
        server.flush()  # The idle scheduler dies of a leaked slot.

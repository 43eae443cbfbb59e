"""The short form of `benchmarks.soak`."""

import random

from benchmarks.soak.diffusion import soak
from benchmarks.soak.traffic import held_slots


def test_random_requests_get_the_references_answers(dllm, reference):
    url = dllm("replayed").url
    seen, lines = soak(url, reference, random.Random(0), count=24, clients=6)
    assert seen["equal"] == 24, lines
    assert held_slots(url) == 0

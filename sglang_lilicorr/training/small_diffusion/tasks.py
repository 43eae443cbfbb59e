"""Makes problems whose answers can be checked, and in which each token depends on the one before.

sort:kcxa...=ackx...   the letters in order
sum:3132...=3479...    the running sum's last digit
"""

import random
import string
from itertools import accumulate
from typing import NamedTuple

END = "<end>"
TOKENS = (END, "<unknown>", "sort:", "sum:", "=", *string.digits, *string.ascii_lowercase)
ITEMS = 14
"""A prompt then has 16 tokens, and an answer 15 with its end."""


class Problem(NamedTuple):
    """Holds one prompt with its right answer."""

    task: str
    items: str
    answer: str

    @property
    def prompt(self) -> str:
        return f"{self.task}{self.items}="

    @property
    def prompt_ids(self) -> list[int]:
        return [TOKENS.index(token) for token in (self.task, *self.items, "=")]

    @property
    def answer_ids(self) -> list[int]:
        return [TOKENS.index(token) for token in (*self.answer, END)]


def problems(count: int, source: random.Random) -> list[Problem]:
    """Draw from the two tasks in turn. Each has 4^14 prompts or more, so they hardly repeat."""
    return [_sum(source) if index % 2 else _sort(source) for index in range(count)]


def _sort(source: random.Random) -> Problem:
    letters = source.choices(string.ascii_lowercase, k=ITEMS)
    return Problem("sort:", "".join(letters), "".join(sorted(letters)))


def _sum(source: random.Random) -> Problem:
    digits = source.choices(range(4), k=ITEMS)
    sums = (total % 10 for total in accumulate(digits))
    return Problem("sum:", "".join(map(str, digits)), "".join(map(str, sums)))

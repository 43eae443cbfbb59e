"""Which states a block will reach next.

The last step's logits rank its masks, and name a token for each. A *shape* is the set of ranks
that a later state has revealed. The shapes that a rule goes through are counted while serving,
guessed or not, so no rule has to be asked or understood.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from dllm_algorithms import Rule
from sglang_lilicorr.diffusion.block import Block

Shape = tuple[int, ...]
FULL: Shape = (-1,)
NEXT: Shape = (-2,)
"""The block is full and done, and the next one begins."""
MOST_GUESSES = 16
_MANY_MASKS, _MEMORY, _REVISED_EVERY = 8, 1024, 16


class RevealStats:
    """How often each path of shapes has followed, for one kind of block."""

    def __init__(self, masks: int, edits: bool) -> None:
        chain = [tuple(range(count)) for count in range(1, masks)] + [FULL] * (edits and masks > 0)
        chain.append(NEXT)
        self._tries = 2.0
        self._paths = {tuple(chain[: n + 1]): 0.8**n for n in range(len(chain))}
        self._best: dict[int, tuple[float, list[Shape]]] = {}

    def tried(self) -> None:
        self._tries += 1
        if self._tries > _MEMORY:
            self._tries /= 2
            self._paths = {path: count / 2 for path, count in self._paths.items() if count > 1}
        if self._tries < _REVISED_EVERY or self._tries % _REVISED_EVERY < 1:
            self._best.clear()

    def saw(self, path: tuple[Shape, ...]) -> None:
        self._paths[path] = self._paths.get(path, 0) + 1

    def best(self, count: int) -> tuple[float, list[Shape]]:
        """The expected hits of `count` guesses, and their shapes, the most useful first."""
        if count not in self._best:
            chosen: list[Shape] = []
            hits = 0.0
            while len(chosen) < count:
                gains: Counter[Shape] = Counter()
                for path, seen in self._paths.items():  # A hit counts only after those before it.
                    if len(missing := {*path}.difference(chosen)) == 1:
                        gains.update({missing.pop(): round(1000 * seen)})
                if not gains:
                    break
                ((shape, gain),) = gains.most_common(1)
                chosen.append(shape)
                hits += gain / 1000 / self._tries
            self._best[count] = hits, chosen
        return self._best[count]


class GuessTracker:
    """One ranking of a block's masks, and the shapes that the block has since gone through."""

    def __init__(self, block: Block, order: Sequence[int], habits: RevealStats) -> None:
        assert block.hint is not None
        self.habits = habits
        self._tokens, self._order = list(block.tokens), order
        self._likely = [token for token, _ in block.hint]
        self._path: tuple[Shape, ...] = ()

    def tokens(self, shape: Shape) -> list[int] | None:
        """Of this block, even for NEXT. None if it has too few masks for the shape."""
        if shape not in (FULL, NEXT) and shape[-1] >= len(self._order):
            return None
        tokens = list(self._tokens)
        for rank in range(len(self._order)) if shape in (FULL, NEXT) else shape:
            tokens[self._order[rank]] = self._likely[self._order[rank]]
        return tokens

    def follow(self, block: Block) -> bool:
        """After each of the block's steps. Whether a later state may still be guessed."""
        shape = tuple(rank for rank, place in enumerate(self._order) if block.written_at[place])
        shape = NEXT if block.is_done else FULL if block.is_full else shape
        if not shape or shape in self._path or self.tokens(shape) != block.tokens:
            return False
        self._path += (shape,)
        self.habits.saw(self._path)
        return shape != NEXT and len(self._path) < MOST_GUESSES


class Guesser:
    def __init__(self) -> None:
        self._habits = lru_cache(1024)(self._new_habits)  # Requests choose their rules' options.

    def hunches(self, block: Block) -> list[GuessTracker]:
        """By confidence, and from the left. There is none before a block's first step."""
        if (hint := block.hint) is None:
            return []
        places = [at for at in range(block.given, len(hint)) if not block.written_at[at]]
        orders = sorted(places, key=lambda at: -hint[at][1]), places
        kind = block.options.rule, block.options.sampling is None, min(len(places), _MANY_MASKS)
        return [
            GuessTracker(block, order, self._habits(*kind, way)) for way, order in enumerate(orders)
        ]

    @staticmethod
    def _new_habits(rule: Rule, _is_greedy: bool, masks: int, _way: int) -> RevealStats:
        return RevealStats(masks, rule.steps_without_masks() > 0)

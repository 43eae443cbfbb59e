"""Searches one request's growing answer for one pattern."""

from sglang_lilicorr.stop_patterns.translate import Translation


class Search:
    """Turns a text into cells, and runs the translated pattern on them.

    A character gets its cell when it first occurs. If that needs a new symbol, the RE2 pattern is
    compiled again.
    """

    def __init__(self, pattern: Translation) -> None:
        self._pattern = pattern
        self._cells: dict[int, str] = {}
        """The cell of each code point so far, in the form that `str.translate` takes."""
        self._symbols: dict[tuple[bool, ...], int] = {}
        """The symbol for each combination of the pattern's sets that has held a character."""
        self._compiled = pattern.compile(self._symbols_by_set(), is_text_empty=True)

    def finds(self, text: str) -> bool:
        """True if `re.search` would find the pattern in `text`."""
        if not text:
            for_empty_text = self._pattern.compile(self._symbols_by_set(), is_text_empty=True)
            return bool(for_empty_text.match(""))
        known_symbols = len(self._symbols)
        for character in set(text):
            if ord(character) not in self._cells:
                self._cells[ord(character)] = self._cell(character)
        if len(self._symbols) > known_symbols:
            self._compiled = self._pattern.compile(self._symbols_by_set(), is_text_empty=False)
        cells = text.translate(self._cells)
        if text.endswith("\n"):
            # Under any flags, `$` matches before a final line break. So its left edge is one too.
            cells = cells[:-3] + "\n" + cells[-2:]
        return bool(self._compiled.match(cells.encode()))

    def _cell(self, character: str) -> str:
        held_by = tuple(bool(members.match(character)) for members in self._pattern.sets)
        symbol = chr(self._symbols.setdefault(held_by, len(self._symbols)))
        if character == "\n":
            left = "\n" if self._pattern.ends_at_each_line else " "
            return left + symbol + "\n"
        edge = "w" if self._pattern.word.match(character) else " "
        return edge + symbol + edge

    def _symbols_by_set(self) -> list[list[int]]:
        """For each of the pattern's sets, list the symbols of the characters that it holds."""
        return [
            [symbol for held_by, symbol in self._symbols.items() if held_by[index]]
            for index in range(len(self._pattern.sets))
        ]

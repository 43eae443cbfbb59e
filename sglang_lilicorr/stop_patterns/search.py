"""The search for one pattern in one request's growing answer."""

from sglang_lilicorr.stop_patterns.translate import Translation


class Search:
    """It learns each character's cell when it first meets that character."""

    def __init__(self, pattern: Translation) -> None:
        self._pattern = pattern
        self._cells: dict[int, str] = {}
        """By code point, for `str.translate`."""
        self._symbols: dict[tuple[bool, ...], int] = {}
        """By which of the pattern's sets hold a character."""
        self._compiled = pattern.compile(self._symbols_by_set(), is_text_empty=True)

    def finds(self, text: str) -> bool:
        """Whether `re.search` would find the pattern in `text`."""
        if not text:
            return bool(self._pattern.compile(self._symbols_by_set(), is_text_empty=True).match(""))
        known = len(self._symbols)
        for character in set(text):
            if ord(character) not in self._cells:
                self._cells[ord(character)] = self._cell(character)
        if len(self._symbols) > known:
            self._compiled = self._pattern.compile(self._symbols_by_set(), is_text_empty=False)
        cells = text.translate(self._cells)
        if text.endswith("\n"):  # Under any flags, `$` matches before it.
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
        return [
            [symbol for held_by, symbol in self._symbols.items() if held_by[index]]
            for index in range(len(self._pattern.sets))
        ]

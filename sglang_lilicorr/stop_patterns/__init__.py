"""Searches for a request's `stop_regex` with Python's meaning, but in linear time, by using RE2.

Python's `re` backtracks, so one request's pattern could stall the scheduler for all requests.

The two engines agree on sequences, alternatives and repeats. They disagree on single characters:
RE2's `\\w`, `\\d`, `\\s` and `\\b` know only ASCII, and it folds case in another way. So RE2 never
sees the text itself. Python's `re` says which of the pattern's character sets hold each character,
and RE2 searches a text in which each character has become a *cell* of three:

    left edge, symbol, right edge

Characters that are in the same sets share a symbol. The edges are for the anchors, which RE2 tests
between two cells: a letter for a word character, a newline for a line break, and otherwise a space.

`translate` rewrites a pattern so that it matches cells, and `search` turns a text into cells.
"""

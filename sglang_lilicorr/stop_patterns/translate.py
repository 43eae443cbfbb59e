"""Translates a Python pattern to an RE2 pattern over cells, or says why that is impossible."""

import re
import re._compiler as compiler
import re._constants as ops
import re._parser as parser
from collections.abc import Sequence
from functools import lru_cache

import re2

from sglang_lilicorr.errors import LiLiCorrError

LARGEST = 1000
"""The largest size of all of a request's patterns together. A search's time grows with that size.

It is also RE2's own limit on a repeat's count, and on the product of nested ones.
"""
_NEVER = r"[^\x00-\x{10ffff}]"
_SINGLE_CHARACTERS = (ops.LITERAL, ops.NOT_LITERAL, ops.ANY, ops.IN)
_NEED_BACKTRACKING = {
    ops.ASSERT: "a lookahead or lookbehind",
    ops.ASSERT_NOT: "a lookahead or lookbehind",
    ops.FAILURE: "a lookahead or lookbehind",
    ops.GROUPREF: "a backreference",
    ops.GROUPREF_EXISTS: "a conditional group",
    ops.ATOMIC_GROUP: "an atomic group",
    ops.POSSESSIVE_REPEAT: "a possessive repeat",
}
_OPTIONS = re2.Options()
_OPTIONS.dot_nl = True
_OPTIONS.log_errors = False


class Translation:
    """Holds one pattern as a template for RE2, with a placeholder for each of its character sets.

    It keeps nothing of any text, so requests can share it.
    """

    def __init__(self, pattern: str) -> None:
        self.sets: list[re.Pattern[str]] = []
        """Each literal, class or dot of the pattern, compiled as a Python pattern of its own."""
        self.size = 0
        """The number of the pattern's characters, sets and anchors, with repeats written out."""
        self._pattern = pattern
        self._anchor_flags: dict[re.RegexFlag, bool] = {}
        tree = parser.parse(pattern)
        self._template = self._sequence(tree, tree.state.flags, copies=1)
        self.word = re.compile(r"\w", re.ASCII if self._anchor_flags.get(re.ASCII) else 0)
        """It matches the characters that the pattern's word boundaries count as a word's."""
        self.ends_at_each_line = self._anchor_flags.get(re.MULTILINE, False)
        """Whether `$` matches before every line break, and not just before a final one."""

    def compile(self, symbols: Sequence[Sequence[int]], is_text_empty: bool) -> "re2._Regexp":
        """Fill in the template. `symbols` lists the symbols that each of `sets` holds."""
        listed = ("".join(rf"\x{{{symbol:x}}}" for symbol in held) for held in symbols)
        cells = [f".[{members}]." if members else _NEVER for members in listed]
        # Before Python 3.14, `\B` does not match in an empty text.
        no_boundary = _NEVER if is_text_empty and not re.match(r"\B", "") else r"\B"
        body = self._template.format(*cells, no_boundary=no_boundary)
        # The prefix skips whole cells, so that a match cannot start in the middle of one.
        return re2.compile(rf"\A(?:...)*?(?:{body})", _OPTIONS)

    def _sequence(self, nodes: parser.SubPattern, flags: int, copies: int) -> str:
        """Translate parsed nodes. The repeats around them would write them out `copies` times."""
        parts = []
        for op, value in nodes:
            if op in _SINGLE_CHARACTERS:
                compile_cost = _compile_cost(value) if op is ops.IN else 0
                self._add_size(copies + compile_cost)
                placeholder = f"{{{len(self.sets)}}}"
                parts.append(placeholder)
                single_node = parser.SubPattern(parser.State(), [(op, value)])
                self.sets.append(compiler.compile(single_node, flags))
            elif op is ops.AT:
                self._add_size(copies)
                parts.append(self._anchor(value, flags))
            elif op is ops.SUBPATTERN:
                _, added, removed, body = value
                inner = compiler._combine_flags(flags, added, removed)
                parts.append(self._sequence(body, inner, copies))
            elif op is ops.BRANCH:
                branches = [self._sequence(branch, flags, copies) for branch in value[1]]
                parts.append(f"(?:{'|'.join(branches)})")
            elif op in (ops.MAX_REPEAT, ops.MIN_REPEAT):
                # A lazy repeat changes which match is found, but not whether there is one.
                least, most, body = value
                parts.append(self._repeat(least, most, body, flags, copies))
            else:
                raise self._refusal(
                    f"has {_NEED_BACKTRACKING.get(op, op)}, which cannot be searched in linear "
                    "time. Write it without one"
                )
        if not parts:
            # An empty branch costs RE2 time too, so it counts towards the size.
            self._add_size(copies)
        return "".join(parts)

    def _repeat(
        self, least: int, most: int, body: parser.SubPattern, flags: int, copies: int
    ) -> str:
        is_unbounded = most == ops.MAXREPEAT
        copies *= max(1, least if is_unbounded else most)
        counts = f"{least},{'' if is_unbounded else most}"
        # The braces are doubled because the template will go through `str.format`.
        return f"(?:{self._sequence(body, flags, copies)})" + "{{" + counts + "}}"

    def _anchor(self, kind: object, flags: int) -> str:
        if kind is ops.AT_BEGINNING and flags & re.MULTILINE:
            return "(?m:^)"
        if kind in (ops.AT_BEGINNING, ops.AT_BEGINNING_STRING):
            return r"\A"
        if kind is ops.AT_END_STRING:
            return r"\z"
        if kind is ops.AT_END:
            self._require_one_meaning(re.MULTILINE, flags, "$")
            return "(?m:$)"
        self._require_one_meaning(re.ASCII, flags, r"\b or \B")
        return r"\b" if kind is ops.AT_BOUNDARY else "{no_boundary}"

    def _require_one_meaning(self, flag: re.RegexFlag, flags: int, anchor: str) -> None:
        """Refuse an anchor that has two meanings, since a cell's edges can serve only one."""
        is_set = bool(flags & flag)
        if self._anchor_flags.setdefault(flag, is_set) != is_set:
            raise self._refusal(
                f"has {anchor} both with and without the flag {flag.name}. Send two patterns"
            )

    def _add_size(self, size: int) -> None:
        self.size += size
        _check_size(self.size)

    def _refusal(self, reason: str) -> LiLiCorrError:
        return LiLiCorrError(f"stop_regex {self._pattern!r:.80} {reason}.")


def translate_all(patterns: Sequence[str]) -> list[Translation]:
    """Translate a request's patterns, or raise `LiLiCorrError` with the cause and the fix."""
    _check_size(sum(map(len, patterns)))
    translations: list[Translation] = []
    for pattern in patterns:
        translations.append(_translate(pattern))
        _check_size(sum(translation.size for translation in translations))
    return translations


@lru_cache(maxsize=256)
def _translate(pattern: str) -> Translation:
    try:
        return Translation(pattern)
    except LiLiCorrError:
        raise
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise LiLiCorrError(f"stop_regex is not a valid regular expression: {error}.") from None


def _compile_cost(members: Sequence[tuple[object, tuple[int, int]]]) -> int:
    """Return what a character class adds to a pattern's size for the time it takes to compile.

    Python visits each character of a range below U+10000. A thousand of them count as one unit.
    """
    ranges = (bounds for op, bounds in members if op is ops.RANGE)
    return sum(max(0, min(last, 0xFFFF) - first) for first, last in ranges) // 1000


def _check_size(size: int) -> None:
    if size > LARGEST:
        raise LiLiCorrError(
            f"stop_regex is too large: with their repeats written out, a request's patterns may "
            f"have {LARGEST:,} characters together. Shorten them, or use * or + for a long repeat."
        )

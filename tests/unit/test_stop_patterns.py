"""The linear-time search finds what Python's `re` finds, or the pattern is refused by name."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_lilicorr.errors import LiLiCorrError
from sglang_lilicorr.stop_patterns.search import Search
from sglang_lilicorr.stop_patterns.translate import translate_all

# With those on which RE2 and Python disagree: an Arabic digit, the Kelvin sign, a dotless i,
# a combining accent, and spaces outside ASCII's.
ALPHABET = "abkiAé_1 \n\r{\0你😀\u0663\u212a\u0131\u0301\u00a0\x1c\ud800"
SETS = [
    *[
        r".",
        r"\w",
        r"\W",
        r"\d",
        r"\D",
        r"\s",
        r"\S",
        r"[a-k]",
        r"[^a]",
        r"[^\w\n]",
        r"[\d_é]",
        r"[一-鿿]",
        r"[^\s\S]",
        r"\n",
        r"\{",
    ],
    *"abkIÉ你",
]
ANCHORS = [r"^", r"$", r"\A", r"\Z", r"\b", r"\B"]
GROUPS = [
    "(%s)",
    "(?i:%s)",
    "(?s:%s)",
    "(?-i:%s)",
    "(?:%s)*",
    "(?:%s)+?",
    "(%s)?",
    "(?:%s){2}",
    "(?:%s){,2}",
    "(%s|)",
]
PATTERNS = st.recursive(
    st.sampled_from(SETS + ANCHORS),
    lambda parts: (
        st.lists(parts, min_size=2, max_size=3).map("".join)
        | st.lists(parts, min_size=2, max_size=3).map("|".join)
        | st.builds(str.__mod__, st.sampled_from(GROUPS), parts)
    ),
    max_leaves=6,
)
FLAGS = ["", "(?i)", "(?m)", "(?s)", "(?a)", "(?aim)", "(?x)"]


def search_for(pattern):
    return Search(*translate_all([pattern]))


def assert_like_python(pattern, texts):
    search = search_for(pattern)
    for text in texts:
        assert search.finds(text) == bool(re.search(pattern, text)), (pattern, text)


@pytest.mark.parametrize("flags", FLAGS)
def test_each_set_and_anchor_means_what_it_does_in_python(flags):
    for one in SETS:
        assert_like_python(flags + one, ["", *ALPHABET])
    texts = [left + right for left in ("", *"aé \n") for right in ("", *"aé \n", "\n\n", "\na")]
    for anchor in ANCHORS:
        for form in ("%s", r"\w%s", r"%s\w", r"%s\n", r"\n%s", r"(?s:.)%s(?s:.)"):
            assert_like_python(flags + form % anchor, texts)


@settings(max_examples=200)
@given(st.sampled_from(FLAGS), PATTERNS, st.lists(st.sampled_from(ALPHABET), max_size=8))
def test_a_growing_text_matches_when_it_does_in_python(flags, pattern, characters):
    text = "".join(characters)
    assert_like_python(flags + pattern, [text[:end] for end in (*range(len(text) + 1), 0)])


@pytest.mark.parametrize("pattern", ["(|)" * 40 + r"\0", r"(\w+ ?)+$", "(a|aa)*b", "a*" * 20 + "b"])
def test_what_python_would_never_finish(pattern):
    search = search_for(pattern)
    assert not search.finds("a" * 20_000 + "!")
    assert search.finds("a" * 20_000 + "\0b")


def test_the_largest_pattern_is_searched():
    search = search_for(r"\w{500}\W{500}")
    assert search.finds("é" * 500 + "—" * 500)
    assert not search.finds("é" * 499 + "—" * 500)


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["a(?=b)"], "lookahead"),
        (["(?<!a)b"], "lookbehind"),
        ([r"(a)\1"], "backreference"),
        (["(a)?(?(1)b|c)"], "conditional group"),
        (["(?>a*)a"], "atomic group"),
        (["a*+a"], "possessive repeat"),
        (["a$|(?m:b$)"], "MULTILINE. Send two patterns"),
        ([r"\ba(?a:\b)"], "ASCII. Send two patterns"),
        (["(a{40}){40}"], "1,000 characters together"),
        ([".{400}"] * 3, "1,000 characters together"),
        (["(|||){900}"], "1,000 characters together"),
        (["[\0-\uffff]" * 40], "1,000 characters together"),
        (["a" * 10**6], "1,000 characters together"),
        (["("], "not a valid regular expression"),
        (["(?a)(?u)a"], "not a valid regular expression"),
        (["(" * 499 + ")" * 499], "not a valid regular expression"),
    ],
)
def test_what_cannot_be_searched_is_refused_with_its_cause(patterns, cause):
    with pytest.raises(LiLiCorrError, match=f"^stop_regex .*{cause}"):
        translate_all(patterns)

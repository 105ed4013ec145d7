"""Splits text into sentences by rule, so that no model has to be downloaded."""

import re

_TITLES = "mr mrs ms messrs dr prof rev hon st mt ft gen col capt lt sgt gov sen rep vs v cf"
_BEFORE_NUMBERS = (
    "no nos vol p pp fig ch sec art ca approx jan feb mar apr jun jul aug sep sept oct nov dec"
)
_ABBREVIATIONS = frozenset(_TITLES.split())
_NUMBERED = frozenset(_BEFORE_NUMBERS.split())

_CANDIDATE = re.compile(r"""([.?!…])["'”’)\]]*\s+(?=["'“‘(\[]*(\S))""")
_LAST_WORD = re.compile(r"[\w.]*$")
_INITIALS = re.compile(r"[^\W\d](\.[^\W\d])*")
_LONGEST_ABBREVIATION = 8


def split_sentences(line: str) -> list[str]:
    """The sentences of one line, each with the space after it, so that they join up again."""
    ends = [found.end() for found in _CANDIDATE.finditer(line) if _ends_sentence(found)]
    return [line[a:b] for a, b in zip([0, *ends], [*ends, len(line)], strict=True) if a < b]


def has_sentences(lines: list[str], least: int) -> bool:
    """Whether there are at least that many. Every line that is not empty holds one."""
    return sum(map(bool, lines)) >= least or sum(map(len, map(split_sentences, lines))) >= least


def _ends_sentence(found: re.Match[str]) -> bool:
    mark, following = found.groups()
    before = found.string[max(0, found.start() - _LONGEST_ABBREVIATION) : found.start()]
    word = _LAST_WORD.findall(before)[0].lower()
    if mark != "." or word.endswith(".") or not found[0][1].isspace():
        return not following.islower()  # As after an ellipsis, or in: "Why?" she asked.
    if word in _ABBREVIATIONS or (word != "i" and _INITIALS.fullmatch(word)):
        return False
    if word.isdigit() and found.start() == len(word):  # The number of an item in a list.
        return False
    return not (word in _NUMBERED and following.isdigit())

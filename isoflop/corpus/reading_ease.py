"""Flesch's reading ease of English: near 100 for a primer, and below 30 for a contract."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from isoflop.data.sentences import split_sentences

_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")
_VOWELS = re.compile(r"[aeiouy]+")
# The e of "make", "makes", "baked" and "lately", but not of "table", "races" or "wanted".
_SILENT_E = re.compile(
    r"[aeiouy][^aeiouy]*(?:(?<![^aeiouyl])l|[^aeiouyl])"
    r"(?:e|(?<![cgsxz])(?<![cs]h)es|(?<![td])ed|e(?:ly|ment|ful|less|ness)s?)$"
)
# Vowels that are said apart, as in "radio", "actual" and "being", but not in "nation".
_HIATUS = re.compile(r"(?<![cgst])i[ao]|(?<![gq])u[ao]|[aeiouy]ing|iet|ism$")


class TextCounts(NamedTuple):
    words: int
    sentences: int
    syllables: int

    @property
    def reading_ease(self) -> float:
        """Not a number if there is no word."""
        if not self.words:
            return float("nan")
        return 206.835 - 1.015 * self.words / self.sentences - 84.6 * self.syllables / self.words


def words_of(text: str) -> list[str]:
    """Runs of letters and digits, in lower case. An apostrophe does not end one."""
    return _WORD.findall(text.lower().replace("’", "'"))


def count(text: str, words: Sequence[str]) -> TextCounts:
    """A line's end also ends a sentence, so a heading is one."""
    sentences = (sentence for line in text.splitlines() for sentence in split_sentences(line))
    with_words = sum(1 for sentence in sentences if _WORD.search(sentence))
    return TextCounts(len(words), with_words, sum(map(syllables, words)))


@functools.lru_cache(maxsize=2**17)
def syllables(word: str) -> int:
    """An estimate from the spelling."""
    word = word.removesuffix("'s")[-40:]
    groups = len(_VOWELS.findall(word)) + len(_HIATUS.findall(word))
    return max(1, groups - bool(_SILENT_E.search(word)))

"""Where words and sentences start. Both are read off the tokens, so one store serves every arm."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from isoflop.data.sentences import split_sentences
from isoflop.data.vocabulary import Vocabulary

_BYTE = re.compile(r"<0x(\w\w)>")
_PART = "\ufffd"  # What is decoded from only part of a character.
_SOME_LETTER = "ÿ"
_MOST_PARTS = 8
# How Unicode's names begin in the scripts that put no spaces between words.
_UNSPACED = (
    "CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "BOPOMOFO", "YI ", "THAI",
    "LAO ", "KHMER", "MYANMAR", "TIBETAN", "TAI THAM", "NEW TAI LUE", "JAVANESE", "BALINESE",
)  # fmt: skip
_FULL_STOPS = "。｡！？।॥۔؟።။។"
_SENTENCE_END = re.compile(rf"([{_FULL_STOPS}]|[!?])[{_FULL_STOPS}!?」』”’）)]*")


class _Edges(NamedTuple):
    """How a piece of text meets its neighbours.

    Attributes:
        opens: it starts a word. `closes`: what follows it does.
        clings: it starts with a combining mark, which belongs to the letter before.
    """

    opens: bool
    closes: bool
    clings: bool

    @classmethod
    def of(cls, text: str) -> "_Edges":
        clings = bool(text) and _is_mark(text[0])
        unspaced = any(map(_is_unspaced, text))
        has_letters = any(c.isalnum() or _is_mark(c) or c == _PART for c in text)
        opens = text[:1].isspace() or unspaced or not has_letters
        return cls(opens, unspaced, clings)


class Boundaries:
    """Finds the boundaries in a vocabulary's tokens. Without `every_script`, only at spaces."""

    def __init__(self, vocabulary: Vocabulary, every_script: bool = True) -> None:
        pieces = [_spelt(vocabulary.piece(token)) for token in range(vocabulary.ids.size)]
        self._every_script, self._edges = every_script, np.array(list(map(_Edges.of, pieces)))
        self._is_part = np.array([_PART in piece for piece in pieces])
        self._is_space = np.array([piece == " " for piece in pieces])  # It belongs to what follows.
        self._spellings = [piece.replace(_PART, _SOME_LETTER) for piece in pieces]
        self._after_space = np.array(
            [text[:1].isspace() or not any(map(str.isalnum, text)) for text in self._spellings]
        )
        self._decode = functools.lru_cache(maxsize=2**16)(vocabulary.decode)

    def word_starts(self, tokens: Int[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
        """A word starts at a space. Punctuation is a word of its own, as in ALBERT.

        So is each token of a script without spaces, or the several that spell one character.
        """
        if not self._every_script:
            return self._after_space[tokens]
        rows = tokens.reshape(-1, tokens.shape[-1])
        edges = self._edges[rows]
        for row, its in zip(rows, edges, strict=True):
            for first, stop, text in self._characters(row):
                its[first:stop] = False
                its[first], its[stop - 1, 1] = _inner_edges(text, stop - first > 1)
        opens, closes, clings = np.moveaxis(edges, -1, 0)
        opens[:, 1:] |= closes[:, :-1]
        opens[:, 1:] &= ~self._is_space[rows[:, :-1]] | self._is_space[rows[:, 1:]]
        return (opens & ~clings).reshape(tokens.shape)

    def sentence_starts(self, tokens: Int[np.ndarray, " length"]) -> Int[np.ndarray, " starts"]:
        """The places of those after the first."""
        pieces = [self._spellings[token] for token in tokens.tolist()]
        for first, stop, text in self._characters(tokens) if self._every_script else ():
            pieces[first:stop] = [text.replace(_PART, _SOME_LETTER), *[""] * (stop - first - 1)]
        text = "".join(pieces)
        places = [end - 1 for end in itertools.accumulate(map(len, split_sentences(text)[:-1]))]
        if self._every_script:
            places += [
                found.end()
                for found in _SENTENCE_END.finditer(text)
                if found.end() < len(text)
                and (found[1] in _FULL_STOPS or _is_unspaced(text[found.end()]))
            ]
        return np.unique(np.cumsum(list(map(len, pieces))).searchsorted(places, side="right"))

    def _characters(self, row: Int[np.ndarray, " length"]) -> Iterator[tuple[int, int, str]]:
        """Yields the start, stop and text of each run of tokens that only together spell text."""
        places = np.flatnonzero(self._is_part[row]).tolist()
        tokens, stop = row.tolist() if places else [], 0
        for first in places:
            if first < stop:
                continue
            for stop in range(first + 1, min(first + _MOST_PARTS, len(tokens)) + 1):
                text = self._decode(tuple(tokens[first:stop]))
                if not text.endswith(_PART):
                    break
            has_space = self._spellings[tokens[first]][:1].isspace()
            yield first, stop, " " * has_space + text.lstrip()


boundaries_of = functools.lru_cache(maxsize=4)(Boundaries)


@functools.lru_cache(maxsize=2**16)
def _inner_edges(text: str, is_split: bool) -> tuple[_Edges, bool]:
    """The edges of the first of the tokens that spell `text`, and whether the last closes."""
    edges = _Edges.of(text)
    return edges._replace(closes=edges.closes and not is_split), edges.closes


def _spelt(piece: str) -> str:
    if byte := _BYTE.fullmatch(piece):
        return chr(int(byte[1], 16)) if byte[1] < "80" else _PART
    return piece


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or character in "\u200c\u200d"


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)

"""Where words and sentences start. Both are read off the tokens, so one store serves every arm."""

import functools
import re

import numpy as np
from jaxtyping import Bool, Int

from isoflop.data.sentences import split_sentences
from isoflop.data.vocabulary import Vocabulary

_BYTE = re.compile(r"<0x(\w\w)>")
_SOME_LETTER = "ÿ"  # Stands for a piece that is only part of a character.


class Boundaries:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spellings = [_spelt(vocabulary.piece(token)) for token in range(vocabulary.ids.size)]
        self._widths = np.array(list(map(len, self._spellings)))
        self._starts_word = np.array(
            [text[:1].isspace() or not any(map(str.isalnum, text)) for text in self._spellings]
        )

    def word_starts(self, tokens: Int[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
        """A word starts at a space. Punctuation is a word of its own, as in ALBERT."""
        return self._starts_word[tokens]

    def sentence_starts(self, tokens: Int[np.ndarray, " length"]) -> Int[np.ndarray, " starts"]:
        """The places of those after the first."""
        sentences = split_sentences("".join([self._spellings[token] for token in tokens.tolist()]))
        spaces = np.cumsum(list(map(len, sentences[:-1])), dtype=int) - 1
        return self._widths[tokens].cumsum().searchsorted(spaces, side="right")


boundaries_of = functools.lru_cache(maxsize=4)(Boundaries)


def _spelt(piece: str) -> str:
    if byte := _BYTE.fullmatch(piece):
        return chr(int(byte[1], 16)) if byte[1] < "80" else _SOME_LETTER
    return piece.replace("\ufffd", _SOME_LETTER)

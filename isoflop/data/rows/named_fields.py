"""Truncates T5's inputs, "prefix name: text name: text", in their longest field.

The names are found among the tokens, so that a stored example and a line given to `infer` are cut
alike.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from isoflop.data.rows.truncation import Ids, truncate_longest_first
from isoflop.data.vocabulary import Vocabulary

Truncation = Literal["longest_field", "end"]
FieldNames = tuple[str, ...]
_Spans = list[tuple[int, int]]  # Where each starts and stops.

# The built-in tasks' and the tables' names, in the order in which they are written.
T5S_FIELDS: tuple[FieldNames, ...] = (
    ("sentence1", "sentence2"),
    ("sentence1", "sentence2", "word"),
    ("question1", "question2"),
    ("hypothesis", "premise"),
    ("passage", "question"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "answer", "paragraph"),
    ("question", "A", "B", "C", "D"),
    ("question", "A", "B", "C", "D", "article"),
    ("query", "entities", "passage"),
    ("choice1", "choice2", "premise", "question"),
)


class FieldTruncator:
    """Knows T5's names of fields, and a user's `own`, as one vocabulary spells them."""

    def __init__(self, vocabulary: Vocabulary, own: Sequence[FieldNames] = ()) -> None:
        self._vocabulary = vocabulary
        # Some tokenisers spell the first word of a text unlike the others.
        self._layouts = [
            (
                _as_text(vocabulary.encode([f"{names[0]}:"])[0]),
                [_as_text(vocabulary.encode_after_word(f" {name}:")) for name in names],
            )
            for names in (*own, *T5S_FIELDS)
        ]

    def cut(self, tokens: Ids, room: int, second: Ids | None = None) -> Ids:
        """Returns at most `room` tokens. The prefix and the names stay, if they fit.

        Args:
            second: the tokens of a pair's second text, which is a field even without a name.
        """
        if len(tokens) <= room:
            return tokens
        spans = self._named(tokens, room) or self._unnamed(tokens, second)
        kept = np.ones(len(tokens), bool)
        places = [np.arange(start, stop) for start, stop in spans]
        room_for_text = max(sum(map(len, places)) - (len(tokens) - room), 0)
        for whole, part in zip(places, truncate_longest_first(places, room_for_text), strict=True):
            kept[whole[len(part) :]] = False
        return tokens[kept][:room]

    def _named(self, tokens: Ids, room: int) -> _Spans:
        text, marks = _as_text(tokens.tolist()), []
        for opening, (first, *others) in self._layouts:
            # What comes before the first name is a prefix, and so is short.
            if text.startswith(opening):
                marks += _marks(text, len(opening), others)
            elif 0 <= (at := text.find(first)) <= room // 2:
                marks += _marks(text, at + len(first), others)
        starts, stops = zip(*sorted(marks), strict=True) if marks else ((), ())
        between = zip(itertools.accumulate(stops, max), [*starts[1:], len(text)], strict=False)
        return [(start, stop) for start, stop in between if start < stop]

    def _unnamed(self, tokens: Ids, second: Ids | None) -> _Spans:
        if second is not None and len(second) < len(tokens):
            whole, end = ("".join(self._vocabulary.decode(t).split()) for t in (tokens, second))
            if whole.endswith(end):
                return list(itertools.pairwise([0, len(tokens) - len(second), len(tokens)]))
        return [(0, len(tokens))]


def _marks(text: str, start: int, names: Sequence[str]) -> _Spans:
    """Returns the places of all before `start` and of the names, if they follow in this order.

    A name may occur within a text as well, so it counts at its first place and at its last.
    """
    marks, stop = [(0, start)], len(text)
    for name in names:
        if (at := text.find(name, marks[-1][1])) < 0:
            return []
        marks.append((at, at + len(name)))
    for name in reversed(names):
        stop = text.rfind(name, start, stop)
        marks.append((stop, stop + len(name)))
    return marks


def _as_text(ids: Sequence[int]) -> str:
    """A character for each token, so that `str.find` finds runs of tokens."""
    return "".join(map(chr, ids))

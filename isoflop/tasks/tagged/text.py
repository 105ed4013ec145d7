"""A tagger's input as words, and its tags as entities, both with their places in the text."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from isoflop.metrics.entities import entities_in

Span = tuple[int, int]

# As in the usual training sets, brackets, quotation marks, final punctuation and 's stand alone.
_WORD = re.compile(
    r"""(?:\w\.){2,}(?!\w) | ['’]s\b
    | [^\s(\[{"“‘«] \S*? (?= (?:['’]s)? [.,;:!?)\]}"”’»]{0,8} (?!\S) ) | \S""",
    re.VERBOSE,
)


def word_spans(text: str) -> list[Span]:
    """Returns where the words of running text are: "(Ada's)" has "(", "Ada", "'s" and ")"."""
    return [word.span() for word in _WORD.finditer(text)]


def joined_spans(words: Sequence[str]) -> list[Span]:
    """Returns where the words are once they are joined by spaces."""
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    return [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def tags_between_spaces(text: str, spans: Sequence[Span], tags: Sequence[str]) -> list[str]:
    """Returns a tag for each of `text.split()`: that of its first part with a letter or digit."""
    chunks: list[list[tuple[str, str]]] = []
    for (start, stop), tag in zip(spans, tags, strict=True):
        if not start or text[start - 1].isspace():
            chunks.append([])
        chunks[-1].append((text[start:stop], tag))
    return [max(parts, key=lambda part: any(map(str.isalnum, part[0])))[1] for parts in chunks]


def entities_of(text: str, spans: Sequence[Span], tags: Sequence[str]) -> list[dict[str, Any]]:
    """Returns each entity's type and text, and the characters at which that starts and ends."""
    found = []
    for entity in entities_in(tags):
        start, end = spans[entity.start][0], spans[entity.stop - 1][1]
        found.append({"type": entity.type, "text": text[start:end], "start": start, "end": end})
    return found

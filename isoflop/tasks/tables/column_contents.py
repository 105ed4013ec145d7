"""What a column's name and its first cells say that it holds."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from isoflop.data.readers.tables import normal

PAIRS = (
    ("sentence1", "sentence2"), ("sentencea", "sentenceb"), ("text1", "text2"), ("texta", "textb"),
    ("text", "textpair"), ("premise", "hypothesis"), ("question1", "question2"),
    ("question", "sentence"),
)  # fmt: skip
TEXTS = frozenset({
    *(name for pair in PAIRS for name in pair), "inputs", "input", "instruction", "context",
    "passage", "title", "prompt", "query", "body",
})  # fmt: skip
LABELS = frozenset({"label", "labels", "targets", "target", "output", "class", "score"})
ANSWERS = frozenset({"answer", "response", "completion", "summary", "highlights", "translation"})
KNOWN = TEXTS | LABELS | ANSWERS
LIKE_LABELS = frozenset({"sentiment", "polarity", "emotion", "intent", "rating", "stars"})

# The last word in the name of a column that only keeps the books.
_IDENTIFIER = re.compile(
    r"[a-z]?id\d*|ids|idx|index|[gu]uid|no|row|url|link|file|filename|path|split|fold|lang|language"
    r"|hash|author|user|username|annotator|licen[cs]e|meta|metadata|notes?|remarks?"
)
_TIME = re.compile(r"day|date|time|timestamp|datetime|created|at")
_PANDAS_INDEX = re.compile(r"(unnamed\d*|indexlevel\d+)?")
_NUMBER = re.compile(r"(?i)[-+−]?[\d.,]*\d(e[-+]?\d+)?%?|true|false|n/?a|nan|null")
CODE = re.compile(r"https?://\S+|(?=.*\d)[\w.:/+-]{1,64}|[\d/.-]{8,10}[ T][\d:.+Z]+", re.ASCII)


def keeps_books(name: str, cells: Sequence[Any]) -> bool:
    """Whether it is an id, an index, a date or the like, or nearly empty."""
    if normal(name) in TEXTS | LABELS:
        return False
    if _PANDAS_INDEX.fullmatch(normal(name)) and not are_prose(cells):
        return True
    if not normal(name) or len(filled(cells)) <= len(cells) / 10:
        return True
    last = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())[-1]
    return bool(_TIME.fullmatch(last) or (_IDENTIFIER.fullmatch(last) and not are_prose(cells)))


def is_a_cell(name: str, cells: Sequence[Any]) -> bool:
    """Whether a column's name is rather its first cell, in a file without a header."""
    is_like_them = name in cells or _NUMBER.fullmatch(name) or len(name.split()) > 2
    return normal(name) not in KNOWN and bool(is_like_them or are_prose([name]))


def filled(cells: Iterable[Any]) -> list[str]:
    return [text for cell in cells if cell is not None and (text := str(cell).strip())]


def are_numbers(cells: Sequence[Any]) -> bool:
    return all(map(_NUMBER.fullmatch, filled(cells)))


def are_prose(cells: Sequence[Any]) -> bool:
    texts = filled(cell for cell in cells if not isinstance(cell, dict))
    long = sum(len(text.split()) > 3 or (len(text) > 8 and not text.isascii()) for text in texts)
    return long > len(texts) / 2


def are_classes(cells: Sequence[Any]) -> bool:
    texts = filled(cells)
    return len(set(texts)) <= len(texts) / 2 and not are_prose(cells)


def restates(cells: Sequence[Any], labels: Sequence[Any]) -> bool:
    """Whether the cells are the labels by other names, as "positive" is beside 1."""
    pairs = set(zip(map(str, cells), map(str, labels), strict=True))
    one_to_one = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    return one_to_one and len(pairs) > 1 and are_classes(cells)

"""Tables with a sentence a row: a list of words, and a list of their tags."""

import ast
import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

from etils import epath

from isoflop.data.readers.tables import Table, as_text, normal
from isoflop.data.readers.text_files import Encoding, ReadWarnings
from isoflop.errors import UserError, printable
from isoflop.tasks.tables.columns import flag
from isoflop.tasks.tagged.tags import Sentence, are_entity_tags

WORDS = ("tokens", "words")
_RUNNING_TEXT = ("text", "sentence")
_TAGS = ("ner_tags", "ner", "tags", "labels", "pos_tags", "upos", "chunk_tags")
# As Python or NumPy print a list's items. NumPy puts no commas between them.
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")
_NUMPY_SCALAR = re.compile(r"np\.\w+\((.*)\)")
_ROWS_LOOKED_AT = 20


@dataclasses.dataclass(frozen=True)
class ListColumns:
    """The names of the two columns."""

    words: str
    tags: str

    @classmethod
    def find(cls, file: epath.Path, encoding: Encoding, text: str | None, tag: str | None) -> Self:
        """Takes those that are named. Or else `tokens`, and `ner_tags` or the only other list."""
        table = Table(file, encoding, (*WORDS, *_TAGS, text or "", tag or ""))
        listing = f"{file} has the columns {printable(', '.join(table.columns))}."
        if not (words := _words_in(table, text)):
            raise UserError(f"{listing} Say which has the words: --gin.Columns.text=NAME")
        tags = _among(table, [tag or _TAGS[0]]) or ([] if tag else _parallel_to(table, words[0]))
        if len(tags) != 1:
            flags = "  or  ".join(flag("label", name) for name in tags)
            raise UserError(
                f"{listing} Say which has the tags: {flags or '--gin.Columns.label=NAME'}"
            )
        return cls(words[0], tags[0])

    def sentences(
        self, file: epath.Path, encoding: Encoding, warnings: ReadWarnings
    ) -> Iterator[Sentence]:
        """Yields the rows. One whose lists cannot be read, or differ in length, is skipped."""
        names = self.words, self.tags
        table = Table(file, encoding, names)
        if table.columns and not _among(table, names[:1]):
            raise UserError(f"{file} lacks the column {self.words}, which the training set has.")
        for number, cells in table.rows(names, warnings):
            try:
                words, tags = map(items_of, cells)
            except ValueError:
                warnings.add(
                    "rows skipped for a cell that is no list of words or tags", file, number
                )
                continue
            if tags and len(tags) != len(words):
                warnings.add("rows skipped for not having one tag for each word", file, number)
            elif words:
                yield Sentence(number, words, tags or ("_",) * len(words))


def has_lists(file: epath.Path, encoding: Encoding, text: str | None, tag: str | None) -> bool:
    """Whether a table has a column of words, and one with a tag for each of them."""
    table = Table(file, encoding, (*WORDS, *_TAGS, text or "", tag or ""))
    if not (words := _words_in(table, text)):
        return False
    if not (text or tag or normal(words[0]) in WORDS):
        return True
    rows = itertools.islice(table.rows(words[:1], ReadWarnings()), _ROWS_LOOKED_AT)
    cells = [cell for _, (cell,) in rows]
    # Running text with as many words as its target is no list, unless the names say so.
    is_named = normal(tag or "") in map(normal, _TAGS) or normal(words[0]) in WORDS
    if not (is_named or any(map(is_list_of_words, cells))):
        return False
    if not tag and _among(table, _TAGS[:1]) and max(map(_length, cells), default=0) > 1:
        return True
    return bool({*_parallel_to(table, words[0])} & {*_among(table, [tag] if tag else _TAGS)})


def is_list_of_words(cell: Any) -> bool:
    """Whether it is a list, or one of strings that was printed into text."""
    return isinstance(cell, list) or bool(re.fullmatch(r"""(?s)\[['"].*['"]\]""", str(cell)))


def items_of(cell: Any) -> tuple[str, ...]:
    """Returns a list's items as text. It may be printed into the cell, or be parted by spaces.

    Raises:
        ValueError: if the cell is no such list.
    """
    if not isinstance(cell, list):
        text = as_text(cell) or ""
        cell = _printed_list(text) if re.fullmatch(r"(?s)\[.*\]", text) else text.split()
    # A list of numbers with a gap in it has been through floats.
    return tuple(
        as_text(int(item) if isinstance(item, float) and item.is_integer() else item) or ""
        for item in cell
    )


def _printed_list(text: str) -> list[Any]:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        items = (
            _NUMPY_SCALAR.sub(r"\1", i) if i[0] == "n" else i for i in _ITEM.findall(text[1:-1])
        )
        found = list(map(ast.literal_eval, items))
    except (ValueError, SyntaxError, TypeError):
        if text.startswith("[ ") or " " not in text:  # The sentence itself is in brackets.
            return text.split()
        raise ValueError from None
    if Ellipsis in found:  # NumPy leaves out the middle of a long list.
        raise ValueError
    return found


def _words_in(table: Table, text: str | None) -> list[str]:
    """Running text serves as words only if another column has an entity tag for each."""
    if (named := _among(table, [text] if text else WORDS)) or text:
        return named
    for pair in itertools.product(_among(table, _RUNNING_TEXT), _among(table, _TAGS)):
        rows = itertools.islice(table.rows(pair, ReadWarnings()), _ROWS_LOOKED_AT)
        fitting = (tags for _, (words, tags) in rows if _length(words) == _length(tags) > 1)
        if are_entity_tags({tag for tags in fitting for tag in items_of(tags)}):
            return [pair[0]]
    return []


def _among(table: Table, names: Sequence[str]) -> list[str]:
    return [column for name in names for column in table.columns if normal(column) == normal(name)]


def _parallel_to(table: Table, words: str) -> list[str]:
    """The other columns that mostly have an item for each word, where there are several words."""
    columns = [words, *(column for column in table.columns if column != words)]
    rows = itertools.islice(table.rows(columns, ReadWarnings()), _ROWS_LOOKED_AT)
    lengths = [one for _, cells in rows if (one := list(map(_length, cells)))[0] > 1]
    return [
        column
        for n, column in enumerate(columns)
        if n and 2 * sum(row[n] == row[0] for row in lengths) > len(lengths)
    ]


def _length(cell: Any) -> int:
    try:
        return len(items_of(cell))
    except ValueError:
        return -1

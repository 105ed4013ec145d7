"""The lines of a CoNLL file as cells and sentences, and a sample of them to judge the file by."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from etils import epath

from isoflop.data.readers import text_files
from isoflop.data.readers.tables import normal
from isoflop.data.readers.text_files import Encoding
from isoflop.errors import UserError, printable
from isoflop.tasks.tables.columns import flag
from isoflop.tasks.tagged.tags import entity_form

_WORD_HEADER = re.compile(r"(?i)(word|token|form|text)s?")
TAG_HEADER = re.compile(r"(ner?|u?pos|bio|iob2?|chunk|entity)?(tag|label)s?|ner?|u?pos|entity")
_USUAL_TAG = re.compile(r"O|[BI]-\S+")
_SENTENCE_HEADER = re.compile(r"sent(ence)?(id|idx|index|no|num|number)?")
_SENTENCE_ID = re.compile(r"(?i)(sentence:? )?\S*\d\S*")
_NUMBER = re.compile(r"\d[\d.:-]*")
_SAMPLE_LINES, _LONGEST_SENTENCE, _FIRST_LINES, _TITLE_LINES = 5000, 1000, 50, 5

Lines = Iterable[tuple[int, str]]


def read_lines(file: epath.Path, encoding: Encoding | None) -> Iterator[tuple[int, str]]:
    """Yields numbered lines, without a title above the header. A spreadsheet's cells get tabs.

    Where a column numbers the sentences, an empty line is put between them.
    """
    lines = text_files.read_lines(file, encoding=encoding)
    first = list(itertools.islice(lines, _FIRST_LINES))
    if separator := _separator([line[:1000] for _, line in first if line.strip()]):
        first = [(n, _with_tabs(line, separator)) for n, line in first]
        lines = ((n, _with_tabs(line, separator)) for n, line in lines)
    for place, (_, line) in enumerate(first[: _TITLE_LINES + 1]):
        if any(map(_USUAL_TAG.fullmatch, cells := cells_of(line))):
            break
        if _is_header(cells):
            return _parted_by_id(itertools.chain(first[place:], lines), line)
    return itertools.chain(first, lines)


def blocks_of(lines: Lines, width: int) -> Iterator[list[tuple[int, list[str]]]]:
    """Yields the cells of the lines between empty ones, headers and CoNLL-2003's document marks."""

    def is_break(row: tuple[int, list[str]]) -> bool:
        return not (cells := row[1]) or cells[0].upper() == "-DOCSTART-" or _is_header(cells)

    rows = ((number, cells_of(line, width)) for number, line in lines)
    return (list(block) for parts, block in itertools.groupby(rows, is_break) if not parts)


def cells_of(line: str, width: int = 0) -> list[str]:
    """Between tabs a word may have spaces. Other white space, such as U+00A0, may be a word."""
    if len(cells := _between_tabs(line)) == width:
        return cells
    return [cell for cell in line.replace("\t", " ").split(" ") if cell]


def are_numbers(column: Sequence[str]) -> bool:
    return 10 * sum(map(bool, map(_NUMBER.fullmatch, column))) > 9 * len(column)


@dataclasses.dataclass(frozen=True)
class Sample:
    """A file's first sentences, as the cells of those of its `lines` that have the usual width.

    Attributes:
        tabbed: how many of the lines have that width by their tabs alone.
    """

    file: epath.Path
    width: int
    header: Sequence[str]
    blocks: list[list[list[str]]]
    lines: int
    tabbed: int

    @classmethod
    def of(cls, file: epath.Path, encoding: Encoding | None) -> Self:
        read = itertools.islice(read_lines(file, encoding), _SAMPLE_LINES)
        lines = [(number, line[:1000]) for number, line in read if not line.startswith("#")]
        widths = collections.Counter(len(cells_of(line)) for _, line in lines if line.strip())
        ((width, _),) = widths.most_common(1) or [(0, 0)]
        every = list(blocks_of(lines, width))
        blocks = [[cells for _, cells in block if len(cells) == width] for block in every]
        header = next(filter(_is_header, (cells_of(line, width) for _, line in lines[:20])), ())
        tabbed = sum(len(_between_tabs(line)) == width for _, line in lines)
        return cls(file, width, header, list(filter(None, blocks)), sum(map(len, every)), tabbed)

    @property
    def columns(self) -> list[tuple[str, ...]]:
        return list(zip(*itertools.chain(*self.blocks), strict=True))

    @property
    def names(self) -> list[str]:
        """The header's `normal` names, if it has a name of its own for each column."""
        names = list(map(normal, self.header))
        return names if len({*names}) == len(names) == self.width else []

    def require_sentences(self) -> None:
        longest = max(map(len, self.blocks), default=0)
        if self.width < 2 or not longest:
            raise UserError(
                f"{self.file} needs a word and its tag on each line, parted by a tab or spaces."
            )
        if longest == 1 and len(self.blocks) > 5:
            raise UserError(f"{self.file} has an empty line after every word, so no sentences.")
        if longest > _LONGEST_SENTENCE and len(self.blocks) == 1:
            raise UserError(f"{self.file} needs an empty line after each sentence, and has none.")

    def first_words(self, but: Sequence[int] | None = None) -> int:
        """The header's column of words, or the first of neither numbers nor a document's name.

        It is none of `but`, which are by default those with entities.
        """
        named = [n for n, name in enumerate(self.header) if _WORD_HEADER.fullmatch(name)]
        if named and len(self.header) == self.width:
            return named[0]
        for n, column in enumerate(self.columns):
            varies = any(len({cells[n] for cells in block}) > 1 for block in self.blocks)
            has_tags = entity_form(collections.Counter(column)) if but is None else n in but
            if varies and not has_tags and not are_numbers(column):
                return n
        return 0

    def column(self, name: str, names: Sequence[str], field: str) -> int:
        """Returns the place of the column that a field of Columns gives by name or number."""
        places = {normal(one): n for n, one in enumerate(names[: self.width])}
        places |= {str(n + 1): n for n in range(self.width)}
        if normal(name) not in places:
            raise UserError(
                f"{self.listing()} Columns.{field} is {name!r}, which is none of them. Give its "
                f"number, as in {flag(field, '2')}."
            )
        return places[normal(name)]

    def listing(self) -> str:
        first = ", ".join(f"{n} {cell[:20]!r}" for n, cell in enumerate(self.blocks[0][0], start=1))
        return f"{self.file} has {self.width} columns, which start with {printable(first)}."


def _parted_by_id(lines: Lines, header: str) -> Iterator[tuple[int, str]]:
    """An id may be written on a sentence's first row alone. It is replaced by a plain number."""
    names = list(map(normal, header.split("\t")))
    place = next((n for n, name in enumerate(names) if _SENTENCE_HEADER.fullmatch(name)), None)
    if place is None:
        yield from lines
        return
    current, count = "", 0
    for number, line in lines:
        cells = line.split("\t")
        has_id = place < len(cells) and line.strip()
        if has_id and _SENTENCE_ID.fullmatch(written := cells[place].strip() or current):
            if written != current:
                current, count = written, count + 1
                yield number, ""
            cells[place] = str(count)
        yield number, "\t".join(cells)


def _between_tabs(line: str) -> list[str]:
    # A spreadsheet writes a lone quotation mark as four.
    cells = (part.strip(" ") for part in line.split("\t"))
    return ['"' if cell == '""""' else cell for cell in cells if cell]


def _is_header(cells: Sequence[str]) -> bool:
    return (
        any(map(_WORD_HEADER.fullmatch, cells))
        and any(TAG_HEADER.fullmatch(normal(cell)) for cell in cells)
        and not any(map(_USUAL_TAG.fullmatch, cells))
        and not cells[0].startswith("#")
    )


def _separator(lines: Sequence[str]) -> str | None:
    """What parts the cells as in CSV, if that shows a header or tags where white space does not."""

    def clues(texts: Iterable[str]) -> int:
        rows = [cells for cells in map(cells_of, texts) if cells[1:]]
        tagged = sum(any(map(_USUAL_TAG.fullmatch, cells)) for cells in rows)
        return tagged + len(lines) * any(map(_is_header, rows[: _TITLE_LINES + 1]))

    found = {one: clues(_with_tabs(line, one) for line in lines) for one in "\t,;|"}
    best = max(found, key=found.__getitem__)
    return best if found[best] > clues(lines) + len(lines) / 2 else None


def _with_tabs(line: str, separator: str) -> str:
    try:
        return "\t".join(next(csv.reader([line], delimiter=separator), ()))
    except csv.Error:
        return line

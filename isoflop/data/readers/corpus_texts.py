"""The texts in one file of a corpus: its paragraphs, the whole file, or a column of a table."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop.data.readers import documents, json_files, tables, text_files
from isoflop.data.readers.tables import Table, as_text, normal
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError

# Columns that describe a text, and so are no rival to the one that holds it.
_ABOUT = re.compile(
    r"(doc|document|row|article|page)?(id|idx|index|uuid|url|date|timestamp|hash)|unnamed\d+"
    r"|indexlevel\d+|meta|metadata|labels?|lang|language|licen[cs]e|split|path|filename"
)
_NUMBER = re.compile(r"[-+]?[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_ROWS_LOOKED_AT = 100
_COLUMNS_LISTED = 20


def is_table(file: epath.Path, encoding: str) -> bool:
    """By its suffix or, for JSON under another name, by how it starts."""
    if documents.suffix(file) in tables.SUFFIXES:
        return True
    with contextlib.closing(text_files.read_lines(file, encoding=encoding)) as lines:
        return json_files.starts_json(next((line for _, line in lines if line.strip()), ""))


def text_column(table: Table, named: Sequence[str]) -> str | None:
    """The first of `named` that the table has, or `text`, or the only one that can hold the text.

    An empty file has none. Raises UserError if there is more than one reading.
    """
    by_name = {normal(column): column for column in table.columns}
    for name in map(normal, named or ["text"]):
        if name in by_name:
            return by_name[name]
    if not by_name:
        return None
    rivals = [column for name, column in by_name.items() if not _ABOUT.fullmatch(name)]
    rows = itertools.islice(table.rows(rivals, ReadWarnings()), _ROWS_LOOKED_AT)
    kinds: dict[str, set[type]] = {}
    for _, cells in rows:
        for column, cell in zip(rivals, cells, strict=True):
            if isinstance(cell, list | dict) or (
                isinstance(cell, str) and not _NUMBER.fullmatch(cell)
            ):
                kinds.setdefault(column, set()).add(type(cell))
    if list(kinds.values()) == [{str}] and not named:
        return next(iter(kinds))
    listed = ", ".join(column[:40] for column in table.columns[:_COLUMNS_LISTED])
    wanted = " or ".join(named or ["text"])
    flags = [f"--gin.CORPUS_COLUMN={normal(c)}" for c in kinds if str in kinds[c]][:3]
    raise UserError(
        f"{table.file} has the columns {listed}, and none is called {wanted}. "
        + (f"Name the one with the text: {' or '.join(flags)}" if flags else "None holds text.")
    )


def of_table(table: Table, named: Sequence[str], warnings: ReadWarnings) -> Iterator[str]:
    if (column := text_column(table, named)) is None:
        warnings.add("files skipped as empty", table.file)
        return
    if not named and normal(column) != "text":
        warnings.add(f"files whose text is taken from the column {column}", table.file)
    for number, (cell,) in table.rows([column], warnings):
        if not isinstance(cell, str):
            warnings.add(f"rows skipped for having no text under {column}", table.file, number)
        elif text := as_text(cell):
            yield text
        else:
            warnings.add("documents skipped as empty", table.file, number)


def of_text(file: epath.Path, encoding: str, whole: bool) -> Iterator[str]:
    """The file's paragraphs or, if `whole`, the file as one document."""
    return documents.paragraphs(text_files.read_lines(file, encoding=encoding), joined=whole)

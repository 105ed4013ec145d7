"""The texts in one file of a corpus: its paragraphs, the whole file, or a column of a table."""

import contextlib
from collections.abc import Iterator

from etils import epath

from isoflop.data.readers import documents, json_files, tables, text_files
from isoflop.data.readers.tables import Table, as_text
from isoflop.data.readers.text_files import Encoding, ReadWarnings


def is_table(file: epath.Path, encoding: Encoding) -> bool:
    """By its suffix or, for JSON under another name, by how it starts."""
    if documents.suffix(file) in tables.SUFFIXES:
        return True
    with contextlib.closing(text_files.read_lines(file, encoding=encoding)) as lines:
        return json_files.starts_json(next((line for _, line in lines if line.strip()), ""))


def of_table(table: Table, column: str, warnings: ReadWarnings) -> Iterator[str]:
    for number, (cell,) in table.rows([column], warnings):
        if not isinstance(cell, str):
            warnings.add(f"rows skipped for having no text under {column}", table.file, number)
        elif text := as_text(cell):
            yield text
        else:
            warnings.add("documents skipped as empty", table.file, number)


def of_text(file: epath.Path, encoding: Encoding, whole: bool) -> Iterator[str]:
    """The file's paragraphs or, if `whole`, the file as one document."""
    return documents.paragraphs(text_files.read_lines(file, encoding=encoding), joined=whole)

"""The columns and rows of a table, in any format.

table = Table(file, encoding, known=["text", "label"])
table.columns                                   # ("id", "Text", "label")
for number, (text, label) in table.rows(["text", "label"], warnings): ...
"""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from etils import epath

from isoflop.data.readers import arrow_files, documents, json_files, tf_examples
from isoflop.data.readers.delimited import Delimited, normal
from isoflop.data.readers.text_files import UTF_8, Encoding, ReadWarnings, encoding_of, undecodable
from isoflop.errors import UserError

__all__ = ["MAX_FILE_BYTES", "SUFFIXES", "Table", "as_text", "normal"]

DELIMITED = (".csv", ".tsv")
JSON = (".jsonl", ".ndjson", ".json")
BINARY = (*arrow_files.SUFFIXES, *tf_examples.SUFFIXES)
SUFFIXES = (*DELIMITED, *JSON, *BINARY)
MAX_FILE_BYTES = 2**34  # For CSV and TSV, which are read more than once.

_RECORDS_FOR_COLUMNS = 100

Rows = Iterator[tuple[int, list[Any]]]


class Table:
    """CSV, TSV, JSON, JSON Lines, Parquet, Arrow, ArrayRecord or TFRecord, compressed or not.

    In CSV and TSV the separator and the header are found. Empty rows, a title above the header
    and a header that is repeated where files were joined are passed over.

    Args:
        file: its suffix gives the format. Any other suffix than SUFFIXES means JSON Lines.
        encoding: the user's ENCODING, for the formats that are text.
        known: names that the columns may have. They help to tell a header from a title.
    """

    def __init__(
        self, file: epath.Path, encoding: Encoding = UTF_8, known: Collection[str] = ()
    ) -> None:
        self.file, self._encoding, self._known = file, encoding, known
        self._suffix = documents.suffix(file)

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        """The names as they are written. In JSON they are the keys of the first 100 objects."""
        if self._suffix in DELIMITED:
            return tuple(name.strip() for name in self._delimited.header if name.strip())
        if self._suffix in arrow_files.SUFFIXES:
            return tuple(arrow_files.schema_of(self.file).names)
        names: dict[str, None] = {}
        with contextlib.closing(self._records(ReadWarnings())) as records:
            for _, record in itertools.islice(records, _RECORDS_FOR_COLUMNS):
                seen = set(map(normal, names))
                names |= dict.fromkeys(key for key in record if normal(key) not in seen)
        return tuple(names)

    def rows(self, columns: Sequence[str], warnings: ReadWarnings) -> Rows:
        """Yields each row's line or number, from 1, and its cells in `columns`.

        Columns are matched by their `normal` names. A cell of CSV or TSV is a stripped string.
        Any other is as stored: a string, number, bool, list or dict, or None if it is absent, as
        it is in a column that the table lacks. `as_text` evens these out. Rows that cannot be
        read are counted in `warnings`.
        """
        wanted = list(map(normal, columns))
        for name in wanted:
            if len(same := [column for column in self.columns if normal(column) == name]) > 1:
                raise UserError(
                    f"{self.file} has two columns called {name}: {' and '.join(same)}. Rename one."
                )
        if self._suffix in DELIMITED:
            yield from self._delimited.rows(wanted, warnings)
            return
        written = {normal(column): column for column in self.columns}
        keys = [written.get(name, name) for name in wanted]
        for number, record in self._records(warnings, keys):
            try:
                cells = [record[key] for key in keys]
            except KeyError:
                by_name = {normal(key): value for key, value in record.items()}
                cells = [by_name.get(name) for name in wanted]
            if self._suffix not in JSON:
                try:
                    cells = [self._decoded(cell) for cell in cells]
                except UnicodeError as error:
                    raise undecodable(error, self.file, number, self._encoding, True) from None
            yield number, cells

    @functools.cached_property
    def _delimited(self) -> Delimited:
        if (size := self.file.stat().length) > MAX_FILE_BYTES:
            raise UserError(
                f"{self.file} has {size / 2**30:.0f} GiB, and the limit is "
                f"{MAX_FILE_BYTES // 2**30}. Split it: numbered files, such as train-1.csv and "
                "train-2.csv, are read in turn."
            )
        return Delimited.find(self.file, self._encoding, self._known, self._suffix == ".tsv")

    def _records(self, warnings: ReadWarnings, keys: Sequence[str] = ()) -> json_files.Records:
        if self._suffix in arrow_files.SUFFIXES:
            return arrow_files.records(self.file, keys)
        if self._suffix in tf_examples.SUFFIXES:
            return tf_examples.records(self.file)
        return json_files.records(self.file, self._encoding, warnings)

    def _decoded(self, cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(self._decoded, cell))
        if not isinstance(cell, bytes):
            return cell
        # TensorFlow has no other way to store a string, and writes UTF-8.
        is_theirs = self._suffix in tf_examples.SUFFIXES
        return cell.decode(UTF_8 if is_theirs else encoding_of(self.file, self._encoding))


def as_text(cell: Any) -> str | None:
    """A cell as stripped text, or None if it is absent. Raises ValueError for a list or a dict."""
    if cell is None or cell != cell:  # A missing number is NaN.
        return None
    if isinstance(cell, list | dict):
        raise ValueError("a list or an object where text belongs")
    text = str(cell)
    # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    return (text if text.isascii() else text.encode(errors="replace").decode()).strip()

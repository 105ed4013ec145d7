"""Reads CSV, TSV, JSON Lines and Parquet as rows of text, however they were saved.

Python's csv module and pyarrow do the parsing. The header and the dialect are found here. Set to
skip broken rows, CleverCSV 0.8, DuckDB 2.0 and pyarrow 25 all accept an unclosed or ambiguous
quotation mark, and the last two can then merge rows silently.
"""

import csv
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from isoflop.data.readers import documents, text_files
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
MAX_FILE_BYTES = 2**34

_DELIMITERS = ",\t;|"
_LINES_BEFORE_HEADER = 20

# Given a table's column names, says which to read, or None if they are no header.
Chooser = Callable[[Sequence[str]], Sequence[str] | None]
Rows = Iterator[tuple[int, list[str | None]]]


class _NoHeaderError(ValueError):
    """Its arguments are the names that the table has."""


def normal(name: object) -> str:
    """A column's name in lower-case letters and digits: "Sentence 1" becomes "sentence1"."""
    return "".join(filter(str.isalnum, str(name).casefold()))


def read_table(
    file: epath.Path,
    choose: Chooser,
    warnings: ReadWarnings,
    advice: Callable[[Sequence[str]], str],
) -> Rows:
    """Yields each row's line number and its chosen cells, stripped. An absent cell is None.

    Args:
        file: a table, whose suffix gives its format.
        choose: takes the normalised column names, and returns those to read, or None.
        warnings: counts the rows that are skipped.
        advice: takes the column names, and returns what to tell the user if `choose` gave None.
    """
    if (size := file.stat().length) > MAX_FILE_BYTES:
        raise UserError(
            f"{file} has {size / 2**30:.0f} GiB, and the limit is {MAX_FILE_BYTES // 2**30}. Split "
            "it: numbered files, such as train-1.csv and train-2.csv, are read in turn."
        )
    suffix = documents.suffix(file)
    read = {".parquet": _parquet, ".csv": _delimited, ".tsv": _delimited}.get(suffix, _json_lines)
    try:
        yield from read(file, choose, warnings)
    except _NoHeaderError as error:
        names = [str(name) for name in error.args if str(name).strip()]
        listed = ", ".join(name[:40] for name in names[:12]) or "(none)"
        raise UserError(f"{file} has the columns {listed}. {advice(names)}") from None


def _chosen_columns(file: epath.Path, names: Sequence[object], choose: Chooser) -> Sequence[str]:
    header = list(map(normal, names))
    if (columns := choose(header)) is None:
        raise _NoHeaderError(*names)
    for column in columns:
        if header.count(column) > 1:
            raise UserError(f"{file} has two columns called {column}. Rename one.")
    return columns


def _as_text(value: Any) -> str | None:
    if value is None or value != value:  # A missing number is NaN.
        return None
    if isinstance(value, list | dict):
        raise ValueError
    return str(value).encode(errors="replace").decode().strip()


def _record_rows(file: epath.Path, numbered: Any, choose: Chooser, warnings: ReadWarnings) -> Rows:
    columns = None
    for number, record in numbered:
        columns = columns or _chosen_columns(file, list(record), choose)
        cells = {normal(key): value for key, value in record.items()}
        try:
            yield number, [_as_text(cells.get(column)) for column in columns]
        except ValueError:
            warnings.add("rows skipped for a list or an object where text belongs", file, number)


def _json_lines(file: epath.Path, choose: Chooser, warnings: ReadWarnings) -> Rows:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in text_files.read_lines(file, warnings):
            try:
                record = json.loads(line, strict=False)
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict):
                yield number, record
            elif number == 1 and line.lstrip().startswith("["):
                raise UserError(
                    f"{file} is one JSON array. Save it as JSON Lines: one object a line."
                )
            elif line.strip():
                warnings.add("lines skipped as not a JSON object", file, number)

    return _record_rows(file, records(), choose, warnings)


def _parquet(file: epath.Path, choose: Chooser, warnings: ReadWarnings) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with file.open("rb") as stored:
            batches = pyarrow.parquet.ParquetFile(stored).iter_batches()
            records = (record for batch in batches for record in batch.to_pylist())
            yield from _record_rows(file, enumerate(records, start=1), choose, warnings)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is not Parquet, or is cut short: {error}") from error


@dataclasses.dataclass(frozen=True)
class _Dialect:
    file: epath.Path
    header_line: int
    delimiter: str
    width: int
    places: list[int]

    def rows(self, quoted: bool, warnings: ReadWarnings) -> Iterator[tuple[int, list[str]]]:
        numbered = itertools.islice(
            text_files.read_lines(self.file, warnings), self.header_line, None
        )
        csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_LINE_CHARACTERS))
        reader = csv.reader(
            (f"{line}\n" for _, line in numbered),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        number = self.header_line + 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield number, cells
                number = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.file}:{number}: a quotation mark is not closed as CSV asks ({error}), so "
                "rows could run together. Double each mark inside a quoted cell."
            ) from error

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.width and not "".join(cells[self.width :]).strip()


def _delimited(file: epath.Path, choose: Chooser, warnings: ReadWarnings) -> Rows:
    dialect = _find_dialect(file, choose)
    for number, cells in dialect.rows(
        dialect.delimiter != "\t" or _tabs_are_quoted(dialect), warnings
    ):
        if dialect.fits(cells):
            yield number, [cells[place].strip() for place in dialect.places]
        else:
            warnings.add(f"rows skipped for not having {dialect.width} columns", file, number)


def _find_dialect(file: epath.Path, choose: Chooser) -> _Dialect:
    """The header is the first line that some delimiter splits into known names."""
    first: list[str] = []
    delimiters = ("\t" if documents.suffix(file) == ".tsv" else "") + _DELIMITERS  # Ties go first.
    for number, line in itertools.islice(
        text_files.read_lines(file, ReadWarnings()), _LINES_BEFORE_HEADER
    ):
        splits = [next(csv.reader([line[:10_000]], delimiter=d), []) for d in delimiters]
        for delimiter, names in sorted(
            zip(delimiters, splits, strict=True), key=lambda s: -len(s[1])
        ):
            header = list(map(normal, names))
            if choose(header) is not None:
                places = [header.index(column) for column in _chosen_columns(file, names, choose)]
                width = max(place for place, name in enumerate(header) if name) + 1
                return _Dialect(file, number, delimiter, width, places)
            first = first if len(first) > 1 else max(first, names, key=len)
    raise _NoHeaderError(*first)


def _tabs_are_quoted(dialect: _Dialect) -> bool:
    """Spreadsheets quote a TSV's cells, and most programs do not. The rows must tell which."""
    plain = [(number, dialect.fits(cells)) for number, cells in dialect.rows(False, ReadWarnings())]
    try:
        quoted = [
            (number, dialect.fits(cells)) for number, cells in dialect.rows(True, ReadWarnings())
        ]
    except UserError:
        return False
    plain_faults, quoted_faults = (sum(not fits for _, fits in rows) for rows in (plain, quoted))
    if plain_faults == quoted_faults and len(plain) != len(quoted):
        line = next(a for (a, _), b in itertools.zip_longest(plain, quoted) if not b or a != b[0])
        raise UserError(
            f"{dialect.file}:{line - 1}: a quotation mark may be text, or may join the next line "
            "to this cell. Save the file as CSV or JSON Lines."
        )
    return quoted_faults <= plain_faults

"""CSV and TSV as people save them.

Python's csv module does the parsing. The header and the separator are found here. Set to skip
broken rows, CleverCSV 0.8, DuckDB 2.0 and pyarrow 25 all accept an unclosed or ambiguous quotation
mark, and the last two can then merge rows silently.
"""

import contextlib
import csv
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from etils import epath

from isoflop.data.readers import text_files
from isoflop.data.readers.text_files import Encoding, ReadWarnings
from isoflop.errors import UserError

# A quotation mark that is never closed would otherwise take the whole file into one cell.
MAX_CELL_CHARACTERS = 2**25

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_LINES_BEFORE_HEADER = 20
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 2**20
_USUAL_NAMES = ("text", "content", "label", "id")

Numbered = tuple[int, list[str]]


@functools.lru_cache(maxsize=1024)
def normal(name: object) -> str:
    """A column's name in lower-case letters and digits: "Sentence 1" becomes "sentence1"."""
    return "".join(filter(str.isalnum, str(name).casefold()))


@dataclasses.dataclass(frozen=True)
class Delimited:
    """A file's layout. `title` has the rows above the header, and `header_line` counts from 1."""

    file: epath.Path
    encoding: Encoding
    separator: str = ","
    header: Sequence[str] = ()
    header_line: int = 0
    title: Sequence[Sequence[str]] = ()

    @classmethod
    def find(
        cls, file: epath.Path, encoding: Encoding, known: Collection[str], prefer_tabs: bool
    ) -> "Delimited":
        """The header is the first line that the rows under it fit, unless `known` names tell."""
        csv.field_size_limit(MAX_CELL_CHARACTERS)
        names, sample = {*map(normal, (*known, *_USUAL_NAMES))}, _sample(file, encoding)
        candidates = []
        for separator in dict.fromkeys("\t" * prefer_tabs + _SEPARATORS):  # Ties go to the first.
            rows, passed_a_header = _sample_rows(sample, separator), False
            for place, (number, cells) in enumerate(rows[:_LINES_BEFORE_HEADER]):
                header, under = _trimmed(cells), rows[place + 1 :]
                found = len(names & {*map(normal, header)})
                fits = 2 * sum(_fits(row, len(header)) for _, row in under) >= len(under)
                # Below a row that could be the header, one known name may well be a cell of data.
                if not passed_a_header or found > 1 or found == len(header):
                    title = [_trimmed(row) for _, row in rows[:place]]
                    alone = _NO_SEPARATOR if len(cells) == 1 else separator
                    # A separator in one row of a single column does not make that row the header.
                    rank = found, fits and len(header) > 1, -number, len(header)
                    candidates.append((rank, cls(file, encoding, alone, header, number, title)))
                passed_a_header |= len(header) > 1 and (fits or found > 0)
        return max(candidates, key=lambda one: one[0], default=((), cls(file, encoding)))[1]

    def rows(self, wanted: Sequence[str], warnings: ReadWarnings) -> Iterator[Numbered]:
        """Yields the cells of the columns with these normal names. An absent column's are None."""
        names, width = list(map(normal, self.header)), len(self.header)
        places = _places(wanted, names)
        longest_name = 2 * max(map(len, self.header), default=0) + 8
        for number, cells in self._parsed(self.separator != "\t" or self._tabs_are_quoted):
            if self.title and _trimmed(cells) in self.title:
                continue
            if len(cells) != width and not _fits(cells, width):
                warnings.add(f"rows skipped for not having {width} columns", self.file, number)
                continue
            last = cells[width - 1]  # Most often a label, whose normal form is cached.
            if len(last) <= longest_name and normal(last) in names:
                again = list(map(normal, cells[:width]))
                if sorted(again) == sorted(names):  # A joined file may have another order.
                    places = _places(wanted, again)
                    continue
            chosen = [None if place is None else cells[place].strip() for place in places]
            yield number, chosen  # type: ignore[misc]

    def _parsed(self, quoted: bool) -> Iterator[Numbered]:
        numbered = text_files.read_lines(self.file, encoding=self.encoding)
        reader = csv.reader(
            (f"{line}\n" for _, line in itertools.islice(numbered, self.header_line, None)),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        number = self.header_line + 1
        try:
            for cells in reader:
                if (cells and cells[0].strip()) or any(map(str.strip, cells)):
                    yield number, cells
                number = self.header_line + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(
                    f"{self.file}:{number}: a cell is over {MAX_CELL_CHARACTERS:,} characters "
                    "long, which is the limit. A quotation mark may not be closed."
                ) from error
            raise _QuotingError(
                f"{self.file}:{number}: a quotation mark is not closed as CSV asks ({error}), so "
                "rows could run together. Double each mark inside a quoted cell."
            ) from error

    @functools.cached_property
    def _tabs_are_quoted(self) -> bool:
        """Spreadsheets quote a TSV's cells, and most programs do not. The rows must tell which."""
        try:
            quoted_rows, quoted_faults = self._count(quoted=True)
        except _QuotingError:
            return False
        plain_rows, plain_faults = self._count(quoted=False)
        if plain_faults == quoted_faults and plain_rows != quoted_rows:
            both = itertools.zip_longest(self._parsed(False), self._parsed(True))
            line = next(a[0] for a, b in both if not b or a[0] != b[0])
            raise UserError(
                f"{self.file}:{line - 1}: a quotation mark may be text, or may join the next line "
                "to this cell. Save the file as CSV or JSON Lines."
            )
        return quoted_faults <= plain_faults

    def _count(self, quoted: bool) -> tuple[int, int]:
        """How many rows there are, and how many of them do not fit the header."""
        rows = faults = 0
        for _, cells in self._parsed(quoted):
            rows, faults = rows + 1, faults + (not _fits(cells, len(self.header)))
        return rows, faults


class _QuotingError(UserError):
    pass


def _sample(file: epath.Path, encoding: Encoding) -> list[str]:
    sample, left = [], _SAMPLE_CHARACTERS
    numbered = text_files.read_lines(file, encoding=encoding)
    with contextlib.closing(numbered):
        for _, line in itertools.islice(numbered, _SAMPLE_LINES):
            sample.append(f"{line[:left]}\n")
            if (left := left - len(line)) <= 0:
                break
    return sample


def _sample_rows(sample: Iterable[str], separator: str) -> list[Numbered]:
    """The rows that are not empty, each with the line that it ends on."""
    reader = csv.reader(sample, delimiter=separator, skipinitialspace=True)
    return [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]


def _trimmed(cells: Sequence[str]) -> list[str]:
    """Without the empty cells at the end, with which spreadsheets pad a row."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _fits(cells: Sequence[str], width: int) -> bool:
    return len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip())


def _places(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    return [names.index(name) if name in names else None for name in wanted]

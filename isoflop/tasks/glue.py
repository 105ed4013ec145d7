"""GLUE (Wang et al. 2019), from its own tab-separated files."""

import itertools
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop.errors import UserError
from isoflop.tasks import text_files
from isoflop.tasks.dataset import Declaration, Example
from isoflop.tasks.file_dataset import Benchmark
from isoflop.tasks.text_files import Notes

_LINES_BEFORE_HEADER = 10


class Sst2(Benchmark):
    """Sentiment of sentences from film reviews (Socher et al. 2013)."""

    declaration = Declaration(
        "glue_sst2", "classification", ("negative", "positive"), "sst2", ("sentence",)
    )
    where_to_get = "GLUE's files are at gluebenchmark.com/tasks."

    def files(self, split: str) -> Sequence[epath.Path]:
        return self.require(f"glue/SST-2/{'dev' if split == 'validation' else split}.tsv")

    def read(self, split: str, notes: Notes) -> Iterator[Example]:
        (file,) = self.files(split)
        names = self.declaration.labels
        labels = {spelling: name for n, name in enumerate(names) for spelling in (str(n), name)}
        for number, (sentence, label) in read_columns(file, ("sentence", "label"), notes):
            if name := labels.get(label.strip().lower().removesuffix(".0")):
                yield Example((sentence,), (name,))
            else:
                notes.add("rows skipped for a label that is not 0 or 1", file, number)


def read_columns(
    file: epath.Path, columns: Sequence[str], notes: Notes
) -> Iterator[tuple[int, list[str]]]:
    """The named columns of each row. GLUE quotes nothing, so a quotation mark is plain text."""
    rows = ((number, line.split("\t")) for number, line in text_files.read_lines(file, notes))
    for _, cells in itertools.islice(rows, _LINES_BEFORE_HEADER):
        header = [cell.strip().lower() for cell in cells]
        if set(columns) <= set(header):
            break
    else:
        raise UserError(f"{file}:1: expected tab-separated columns named {' and '.join(columns)}.")
    wanted = [header.index(column) for column in columns]
    for number, cells in rows:
        if not "".join(cells).strip():
            continue
        if len(cells) <= max(wanted) or "".join(cells[len(header) :]).strip():
            notes.add(f"rows skipped for not having {len(header)} columns", file, number)
        else:
            yield number, [cells[index] for index in wanted]

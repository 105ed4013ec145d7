"""Which of a table's columns are its texts and its label. They are taken only if unambiguous."""

import dataclasses
import itertools
import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from isoflop.data.readers import documents
from isoflop.data.readers.tables import DELIMITED, Table, normal
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError, printable, suggest
from isoflop.settings import Settings, revised
from isoflop.tasks.tables.column_contents import (
    ANSWERS,
    CODE,
    LABELS,
    LIKE_LABELS,
    PAIRS,
    TEXTS,
    are_classes,
    are_numbers,
    are_prose,
    filled,
    is_a_cell,
    keeps_books,
    restates,
)

# Each column's name as it is written, and its cells in the first rows.
Sample = Mapping[str, Sequence[Any]]

SAMPLED_ROWS = 500
PAIR_FIELDS = ("sentence1", "sentence2")  # What T5's inputs call the texts of a pair.

_MOST_LISTED = 20
_SAMPLED_DOCUMENTS = 100
_NO_TEXT = "None holds text, unless CORPUS_COLUMN names one."


@dataclasses.dataclass(frozen=True)
class Columns(Settings):
    """What to make of a folder of tables. Whatever is None is worked out from the files.

    Attributes:
        text: one column, or two. For parallel files, the suffix of the source.
        label: a column, or the suffix of the target.
        kind: the name of a kind of task.
        positive: of two labels, the one whose F1 is reported.
        prefix: T5's inputs start with it.
        metrics: the first is the primary one.
        unlabelled: what stands for "no label", beside an empty cell.
        names: of the classes 0, 1 and so on. By default those of a published folder's metadata.
    """

    text: tuple[str, ...] | None = None
    label: str | None = None
    kind: str | None = None
    positive: str | None = None
    prefix: str | None = None
    metrics: tuple[str, ...] | None = None
    unlabelled: tuple[str, ...] | None = revised(None, released=())
    names: tuple[str, ...] | None = revised(None, released=())

    def check(self) -> None:
        self.require("text", self.text is None or len(self.text) in (1, 2), "one column or two")

    def over(self, others: "Columns") -> "Columns":
        """Returns these settings, with those of `others` where these are None."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return Columns(**vars(others) | given)


class AmbiguousColumnsError(UserError):
    """`listing` names the table and its columns, and the `advice` gives flags."""

    def __init__(self, listing: str, advice: str = "") -> None:
        super().__init__(f"{listing} {advice}".strip())
        self.listing = listing


class ChosenColumns(NamedTuple):
    """Columns, by their names as the table writes them."""

    text: tuple[str, ...]
    label: str | None

    def __str__(self) -> str:
        text = f"text from {named_in_words(self.text)}"
        return f"{text}, label from {named_in_words([self.label])}" if self.label else text


def named_in_words(names: Iterable[str]) -> str:
    """A CoNLL file's columns go by their numbers."""
    return " and ".join(f"column {name}" if name.isdigit() else repr(name) for name in names)


def choose(sample: Sample, given: Columns, file: object, needs_label: bool = True) -> ChosenColumns:
    """Returns the columns that are `given`, and for the rest the only ones that can be meant.

    Raises:
        AmbiguousColumnsError: if none or several can be.
    """
    text = tuple(_named(name, sample, file) for name in given.text or ())
    label = _named(given.label, sample, file) if given.label else None
    if label in text:
        raise UserError(f"Columns names {label!r} as both the text and the label.")
    free = [n for n in sample if n not in (*text, label) and not keeps_books(n, sample[n])]
    labels = [label] if label else _labels_among(free, sample, bool(text))
    texts = [text] if text else _texts_among([n for n in free if n not in labels], sample, labels)
    if texts and texts[0] and not (text or label):
        _require_header(sample, (*texts[0], *labels), file, flag("text", texts[0]))
    if len(texts) == 1 and texts[0] and (len(labels) == 1 or not needs_label):
        return ChosenColumns(texts[0], labels[0] if len(labels) == 1 else None)
    raise AmbiguousColumnsError(_listing(file, sample), _advice(sample, texts, labels, needs_label))


def corpus_text(table: Table, named: Sequence[str]) -> str | None:
    """The first of `named` that the table has, or `text`, or the only one that can hold the text.

    An empty file has none. Raises UserError if there is more than one reading.
    """
    by_name, wanted = {normal(column): column for column in table.columns}, named or ["text"]
    found = next((by_name[name] for name in map(normal, wanted) if name in by_name), None)
    if found or not by_name:
        return found
    sample = sample_of(table, _SAMPLED_DOCUMENTS)
    rivals = _could_be_documents(sample)
    texts = [name for name in rivals if any(isinstance(cell, str) for cell in sample[name])]
    flags = [f"--gin.CORPUS_COLUMN={shlex.quote(_as_gin(name))}" for name in texts[:3]]
    if texts and not named:
        _require_header(sample, texts, table.file, flags[0])
        if len(rivals) == 1:
            return texts[0]
    raise UserError(
        f"{_listing(table.file, sample)} None is called {' or '.join(wanted)}. "
        + (f"Name the one with the text: {' or '.join(flags)}" if flags else _NO_TEXT)
    )


def sample_of(table: Table, most_rows: int = SAMPLED_ROWS) -> Sample:
    """Raises UserError if two columns have one name, since either could be meant."""
    names = [name for name in table.columns if normal(name)]
    rows = itertools.islice(table.rows(names, ReadWarnings()), most_rows)
    first = [cells for _, cells in rows]
    return {name: [cells[place] for cells in first] for place, name in enumerate(names)}


def has_label(names: Iterable[str]) -> bool:
    """Whether a column's name says that it is a label. A corpus may have a score."""
    return any(normal(name) in LABELS - {"score"} for name in names)


def suggest_a_task(table: Table) -> bool:
    """Whether a table is labelled, and so no corpus."""
    present = set(map(normal, table.columns))
    if has_label(present) or present & (ANSWERS | LIKE_LABELS):
        return True
    if present & {"text", "content"}:
        return False
    sample = sample_of(table, _SAMPLED_DOCUMENTS)
    return sum(not keeps_books(name, cells) for name, cells in sample.items()) > 1


def in_words(used: Mapping[str, Any], kind: str, classes: Sequence[str]) -> str:
    """Says how a table is read, given a declaration's `columns`, kind and labels."""
    listed = ", ".join(classes[:_MOST_LISTED]) + ", …" * (len(classes) > _MOST_LISTED)
    choice = ChosenColumns(tuple(used["text"]), used.get("label"))
    return printable(f"{choice}; {kind}" + f" of {listed}" * bool(classes))


def flag(field: str, value: str | Sequence[str]) -> str:
    """Returns the flag that sets a field of Columns, quoted for a shell."""
    if not isinstance(value, str) and len(value) == 1:
        (value,) = value
    return f"--gin.Columns.{field}={shlex.quote(_as_gin(value))}"


def _as_gin(value: str | Sequence[str]) -> str:
    # Gin would read 2024, None or %x as something else than a name.
    is_words = re.fullmatch(r"(?!None$|True$|False$)[^\W\d]([\w ]*\w)?", str(value))
    return str(value) if is_words else printable(json.dumps(value, ensure_ascii=False))


def _could_be_documents(sample: Sample) -> list[str]:
    return [
        name
        for name, cells in sample.items()
        if not (keeps_books(name, cells) or are_numbers(cells) or has_label([name]))
    ]


def _require_header(sample: Sample, names: Iterable[str], file: object, otherwise: str) -> None:
    is_delimited = isinstance(file, epath.Path) and documents.suffix(file) in DELIMITED
    if is_delimited and any(is_a_cell(name, sample[name]) for name in names):
        raise UserError(
            f"{_listing(file, sample)} They look like a row of data. Add a header above it or, if "
            f"they are the header, pass {otherwise}"
        )


def _named(name: str, sample: Sample, file: object) -> str:
    found = [column for column in sample if normal(column) == normal(name)]
    if not found:
        advice = suggest(name, sample) or " Catalog.columns_by_folder gives a folder its own."
        absent = f"Columns names {name!r}, which is none of them.{printable(advice)}"
        raise UserError(f"{_listing(file, sample)} {absent}")
    return name if name in found else found[0]


def _labels_among(free: Sequence[str], sample: Sample, text_is_given: bool) -> list[str]:
    """Those with a label's name or, without any, those whose cells could be labels."""
    if named := [name for name in free if normal(name) in LABELS]:
        first, *others = sorted(named, key=lambda name: normal(name) != "label")
        return [first, *(name for name in others if not restates(sample[name], sample[first]))]
    if len(free) == 1:
        return list(free) if text_is_given else []
    return [
        name
        for name in free
        if normal(name) not in TEXTS
        and (normal(name) in ANSWERS or are_numbers(sample[name]) or are_classes(sample[name]))
    ]


def _texts_among(
    free: Sequence[str], sample: Sample, labels: Sequence[str]
) -> list[tuple[str, ...]]:
    """Every way to read the texts from these columns, the likeliest first. () is "another"."""

    def could_be_text(name: str) -> bool:
        cells = sample[name]
        return normal(name) in TEXTS or not (
            are_numbers(cells)
            or all(map(CODE.fullmatch, filled(cells)))
            or any(restates(cells, sample[label]) for label in labels)
            or ("label" in normal(name) and bool(labels))
            or all(isinstance(cell, list) and normal(name).endswith("tags") for cell in cells)
        )

    found = {normal(name): name for name in free if could_be_text(name)}
    pairs = [(found[a], found[b]) for a, b in PAIRS if a in found and b in found]
    if pairs:  # A task has two texts at most, so only more prose leaves any doubt.
        rest = [name for name in found.values() if name not in pairs[0]]
        return [pairs[0], *((n,) for n in rest if normal(n) in TEXTS or are_prose(sample[n]))]
    ways: list[tuple[str, ...]] = [(name,) for name in found.values()]
    ways.sort(key=lambda way: -sum(map(len, filled(sample[way[0]]))))
    if len(found) == 2:
        return [*ways, tuple(found.values())]
    # A column of a few values is hardly the text, if there is another that was passed over.
    odd = len(found) == 1 < len(free) and found.keys().isdisjoint(TEXTS)
    return [*ways, ()] if odd and are_classes(sample[ways[0][0]]) else ways


def _listing(file: object, sample: Sample) -> str:
    names = [printable(name[:40]) for name in sample if name.strip()]
    more = ", …" * (len(names) > _MOST_LISTED)
    return f"{file} has the columns {', '.join(names[:_MOST_LISTED]) or '(none)'}{more}."


def _advice(
    sample: Sample, texts: Sequence[tuple[str, ...]], labels: Sequence[str], needs_label: bool
) -> str:
    doubts, flags = [], []
    ways = [way for way in texts if way]
    if len(texts) != 1:
        doubts.append("the text")
        flags.append([flag("text", way) for way in ways[:4]] or ["--gin.Columns.text=NAME"])
    if needs_label and len(labels) != 1:
        doubts.append("the label")
        others = labels or [name for name in sample if ways and name not in ways[0] and name]
        flags.append([flag("label", name) for name in others[:4]] or ["--gin.Columns.label=NAME"])
    lines = ["  " + "  or  ".join(alternatives) for alternatives in flags]
    return "\n".join([f"Say which is {' and which '.join(doubts)}, as in:", *lines])

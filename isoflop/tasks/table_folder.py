"""A user's task with no Python: a folder of tables or of parallel text."""

import collections
import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

from etils import epath

from isoflop import settings
from isoflop.data.dataset import Declaration, Example
from isoflop.data.file_dataset import FileDataset
from isoflop.data.readers import documents, parallel_files, tables
from isoflop.data.readers.split_files import SPLITS, files_named_for, split_files, stem_of
from isoflop.data.readers.tables import normal
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError, suggest
from isoflop.settings import Settings
from isoflop.tasks.kinds import Kind, kind_named
from isoflop.tasks.kinds.classification import ClassificationKind
from isoflop.tasks.kinds.generation import GenerationKind
from isoflop.tasks.kinds.regression import RegressionKind

MOST_LABELS = 100

_TEXTS = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("text", "textpair"),
    ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence"), ("inputs",),
    ("input",), ("text",), ("sentence",), ("source",),
)  # fmt: skip
_LABELS = ("label", "labels", "targets", "target", "output", "class", "score")
_TEXT_LIKE = ("question", "instruction", "context", "passage", "title", "prompt", "query")
_POSITIVES = ("1", "true", "yes", "positive", "pos")
_SIDES = (("source", "target"), ("src", "tgt"), ("src", "trg"), ("inputs", "targets"))
_LANGUAGES = {"en": "English", "de": "German", "fr": "French", "ro": "Romanian"}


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
    """

    text: tuple[str, ...] | None = None
    label: str | None = None
    kind: str | None = None
    positive: str | None = None
    prefix: str | None = None
    metrics: tuple[str, ...] | None = None

    def check(self) -> None:
        self.require("text", self.text is None or len(self.text) in (1, 2), "one column or two")

    def find(self, header: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
        """The texts' columns and the label's, of which either may be none."""
        texts = [tuple(map(normal, self.text))] if self.text else _TEXTS
        labels = [normal(self.label)] if self.label else _LABELS
        text = next((names for names in texts if set(names) <= set(header)), ())
        return text, [name for name in labels if name in header][:1]

    def advice(self, present: Sequence[str]) -> str:
        """For a table in which `find` found too little."""
        for name in filter(None, (*(self.text or ()), self.label)):
            if normal(name) not in map(normal, present):
                return f"Columns names {name!r}, which is none of them." + (
                    suggest(name, present) or " Catalog.columns_by_folder gives a folder its own."
                )
        return (
            "Two of them must be called text and label, or inputs and targets. Or name them, to "
            "each command: --gin.Columns.text=NAME --gin.Columns.label=NAME."
        )


class TableFolder(FileDataset):
    def __init__(self, folder: epath.Path, columns: Columns) -> None:
        self._folder, self._columns = folder, columns
        self._given_kind = kind_named(columns.kind) if columns.kind else None
        present = [split for split in SPLITS if split_files(folder, split)]
        # It is then no split of its own, or one could choose on it and also report it.
        self._test_stands_in = "validation" not in present
        self.splits = ("train", "validation") if self._test_stands_in else tuple(present)
        if not self.is_at(folder):
            raise UserError(
                f"{folder} needs train, and validation, dev or test, as .csv, .tsv, .jsonl or "
                ".parquet, or as parallel files such as train.en and train.de."
            )

    @classmethod
    def is_at(cls, folder: epath.Path) -> bool:
        train, *others = (folder.is_dir() and files_named_for(folder, s) for s in SPLITS)
        return bool(train and any(others) and {*map(documents.suffix, train)} != {".txt"})

    def _stored(self, split: str) -> str:
        """The split whose files serve for this one."""
        return "test" if split == "validation" and self._test_stands_in else split

    def files(self, split: str) -> Sequence[epath.Path]:
        """Tables of one format, or source files and their targets by turns."""
        found = split_files(self._folder, self._stored(split))
        by_suffix = {documents.suffix(file)[1:]: file for file in found}
        if formats := [suffix for suffix in by_suffix if f".{suffix}" in tables.SUFFIXES]:
            if formats[1:]:
                raise UserError(f"{self._folder} has {split} as {' and '.join(formats)}. Keep one.")
            return [file for file in found if documents.suffix(file) in tables.SUFFIXES]
        named = [(*self._columns.text, self._columns.label)] if self._columns.text else _SIDES
        from_english = [
            ("en", other) for other in by_suffix if other != "en" and len(by_suffix) == 2
        ]
        for sides in (*named, *from_english * (not self._columns.text)):
            if set(sides) <= by_suffix.keys():
                both = [[f for f in found if documents.suffix(f)[1:] == side] for side in sides]
                if list(map(stem_of, both[0])) == list(map(stem_of, both[1])):
                    return [file for pair in zip(*both, strict=True) for file in pair]
                raise UserError(f"Each {split} file of {self._folder} needs its other side.")
        raise UserError(
            f"{self._folder} has {', '.join(file.name for file in found)}. Say which suffix is the "
            "source and which the target: --gin.Columns.text=de --gin.Columns.label=fr."
        )

    def source_fingerprint(self, split: str) -> str:
        return settings.fingerprint([super().source_fingerprint(split), self._columns])

    @functools.cached_property
    def declaration(self) -> Declaration:  # type: ignore[override]
        kind, labels = self._kind_and_labels()
        metrics = self._columns.metrics or kind.table_metrics
        kind.metrics_named(metrics, labels)
        prefix = self._columns.prefix
        if prefix is None and self._parallel:
            names = [_LANGUAGES.get(documents.suffix(file)[1:]) for file in self.files("train")[:2]]
            prefix = f"translate {names[0]} to {names[1]}:" if all(names) else None
        pair = len(next(self._rows("train", ReadWarnings()))[2]) == 2
        fields = ("sentence1", "sentence2") if pair else ()
        name = self._folder.resolve().name
        remark = f"{name} is scored on its test split." * self._test_stands_in
        return Declaration(name, kind.name, labels, prefix or "", fields, metrics, remark)

    def read(self, split: str, warnings: ReadWarnings) -> Iterator[Example]:
        declaration, stored = self.declaration, self._stored(split)
        used = split_files(self._folder, stored)
        if stored != split:
            warnings.add("there is no validation split, so the test split stands in", used[0])
        for file in files_named_for(self._folder, stored):
            if file not in used:
                warnings.add(
                    "files left out, being neither the split nor a numbered part of it", file
                )
        labels, rows = self._training_labels
        if not self._columns.kind and MOST_LABELS < len(labels) <= rows / 10 and split == "train":
            cause = f"over {MOST_LABELS} labels repeat, so this is {declaration.kind}"
            warnings.add(f"{cause} unless Columns.kind = 'classification'", used[0])
        read_as = kind_named(declaration.kind).table_labels
        for file, number, texts, label in self._rows(split, warnings):
            if label and read_as == "numbers":
                label = f"{_number(label, f'{file}:{number}', self._commas_are_decimal):.15g}"
            elif label and read_as == "names":
                label = _label_name(label)
                if split == "test" and label == "-1" and label not in declaration.labels:
                    label = None  # Hugging Face's mark for a label that is withheld.
                elif label not in declaration.labels:
                    raise UserError(
                        f"{file}:{number}: the label {label!r} is not in the training set, which "
                        f"has {', '.join(declaration.labels)}."
                    )
            yield Example(texts, (label,))

    @property
    def _parallel(self) -> bool:
        return documents.suffix(self.files("train")[0]) not in tables.SUFFIXES

    def _rows(
        self, split: str, warnings: ReadWarnings
    ) -> Iterator[tuple[epath.Path, int, tuple[str, ...], str | None]]:
        files = self.files(split)
        if documents.suffix(files[0]) not in tables.SUFFIXES:
            for sources, targets in zip(files[::2], files[1::2], strict=True):
                pairs = parallel_files.read_pairs(sources, targets, warnings)
                for number, (source, target) in enumerate(pairs, start=1):
                    yield targets, number, (source,), target
            return
        width = 0
        unread: set[str] = set()

        def choose(header: Sequence[str]) -> list[str] | None:
            nonlocal width
            text, label = self._columns.find(header)
            width = len(text)
            unread.update({*header} & {*_TEXT_LIKE} - {*text} if text and label else ())
            return [*text, *label] if text and (label or split == "test") else None

        for file in files:
            for number, cells in tables.read_table(file, choose, warnings, self._columns.advice):
                texts, label = cells[:width], next(iter(cells[width:]), None) or None
                if not all(texts):
                    warnings.add("rows skipped for having no text", file, number)
                elif label is None and split != "test":
                    warnings.add("rows skipped for having no label", file, number)
                else:
                    yield file, number, tuple(map(str, texts)), label
        for column in () if self._columns.text else sorted(unread):
            warnings.add(f"the column {column} is not read unless Columns.text names it", files[0])

    @functools.cached_property
    def _training_labels(self) -> tuple[Mapping[str, int], int]:
        """Their counts, for up to more than a classifier has, and how many rows were read."""
        warnings, found = ReadWarnings(), collections.Counter[str]()
        needs_all = self._given_kind and self._given_kind.table_labels == "names"
        for *_, label in self._rows("train", warnings):
            found[str(label)] += 1
            if len(found) > 100 * MOST_LABELS and not needs_all:
                break
        if not found:
            raise UserError(
                "\n".join([f"{self.files('train')[0]} has no rows.", *warnings.messages()])
            )
        return found, found.total()

    @functools.cached_property
    def _commas_are_decimal(self) -> bool:
        return any(
            re.fullmatch(r"-?\d*,(\d\d?|\d{4,})|-?0,\d+", n) for n in self._training_labels[0]
        )

    def _kind_and_labels(self) -> tuple[Kind, tuple[str, ...]]:
        written, rows = self._training_labels
        names, kind = set(map(_label_name, written)), self._given_kind
        numeric = [name for name in names if re.fullmatch(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", name)]
        whole = all(name.lstrip("-").isdigit() for name in numeric)
        few = len(names) <= MOST_LABELS and len(names) <= max(rows / 2, 2)
        if kind is None and self._parallel:
            kind = GenerationKind()
        elif kind is None and len(numeric) > len(names) / 2 and not (whole and few):
            kind = RegressionKind()
        elif kind is None:
            kind = ClassificationKind() if few else GenerationKind()
        if kind.table_labels != "names":
            return kind, ()
        if len(names) < 2:
            raise UserError(f"{self.files('train')[0]} has only the label {names.pop()!r}.")
        ordered = sorted(names, key=lambda n: (int(n) if whole and n in numeric else math.inf, n))
        if len(names) == 2:
            ordered.sort(key=self._positive_of(ordered).__eq__)
        return kind, tuple(ordered)

    def _positive_of(self, pair: Sequence[str]) -> str:
        """Where the names do not tell, the rarer: always answering the other must not score."""
        if self._columns.positive is not None:
            if (named := _label_name(self._columns.positive)) in pair:
                return named
            raise UserError(f"Columns.positive must be {' or '.join(pair)}.")
        counts = collections.Counter[str]()
        for written, count in self._training_labels[0].items():
            counts[_label_name(written)] += count
        told = [n for n in pair if n in _POSITIVES and pair != ["1", "2"]]
        told += [
            n for n in pair if any(re.fullmatch(rf"no[nt]?[-_ ]?{re.escape(n)}", o) for o in pair)
        ]
        return told[0] if told else min(reversed(pair), key=counts.__getitem__)


def _label_name(label: str) -> str:
    """ " Positive" is "positive", and a spreadsheet's "1,0" is "1"."""
    words = unicodedata.normalize("NFKC", label).casefold().split()
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", " ".join(words))


def _number(cell: str, place: str, decimal_commas: bool) -> float:
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) and not decimal_commas:
        raise UserError(
            f"{place}: the comma in {cell} may mark decimals or thousands. Use a point."
        )
    try:
        if math.isfinite(value := float(cell.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise UserError(f"{place}: {cell!r} is not a plain number, as the other labels are.")

"""A user's tagging task: a folder of CoNLL files, or of tables with lists of words and tags."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop import settings
from isoflop.data.dataset import Declaration, Example
from isoflop.data.file_dataset import FileDataset
from isoflop.data.readers import data_folders, documents, tables
from isoflop.data.readers.data_folders import DataFolder
from isoflop.data.readers.split_files import SPLITS
from isoflop.data.readers.text_files import UTF_8, Encoding, ReadWarnings
from isoflop.errors import UserError, printable
from isoflop.metrics.entities import ENTITY_METRICS, marks_entities
from isoflop.tasks.kinds.tagging import TaggingKind
from isoflop.tasks.tables.columns import Columns
from isoflop.tasks.tables.remembered import Remembered
from isoflop.tasks.tagged import conll, list_columns
from isoflop.tasks.tagged.conll import ConllColumns
from isoflop.tasks.tagged.list_columns import ListColumns
from isoflop.tasks.tagged.tags import Sentence, TagSet


class TaggedFolder(FileDataset):
    """The training set decides the columns and the tags. Without one, it can only be scored."""

    def __init__(
        self,
        folder: epath.Path,
        given: Columns,
        encoding: Encoding = UTF_8,
        remembered: Remembered | None = None,
    ) -> None:
        self.folder, self.given, self.encoding = _opened(folder), given, encoding
        self._remembered = remembered or Remembered()
        present = [split for split in SPLITS if self.folder.files(split)]
        if present in ([], ["train"]):
            raise UserError(f"{folder} needs train, and validation, dev or test, as in dev.conll.")
        given.require("text", len(given.text or ()) < 2, "one column, for tagging")
        self._first = present[0]
        # It is then no split of its own, or one could choose on it and also report it.
        self._test_stands_in = "validation" not in present
        self.splits = (*present[:-1], "validation") if self._test_stands_in else tuple(present)
        formats = _one_of_each_format(self.folder.files(self._first))
        self._are_lists = any(_has_lists(file, given, encoding) for file in formats) or (
            any(documents.suffix(file) in tables.SUFFIXES for file in formats)
            and not any(conll.is_conll(file, encoding) for file in formats)
        )

    @classmethod
    def is_at(cls, path: epath.Path, given: Columns, encoding: Encoding = UTF_8) -> bool:
        if given.kind or not data_folders.is_folder(path):
            return given.kind == TaggingKind.name and data_folders.is_folder(path)
        files = next(filter(None, map(DataFolder.at(path).files, SPLITS)), [])
        return any(
            _has_lists(file, given, encoding) or conll.is_conll(file, encoding)
            for file in _one_of_each_format(files)
        )

    def files(self, split: str) -> Sequence[epath.Path]:
        stored = "test" if split == "validation" and self._test_stands_in else split
        if self._are_lists:
            found = self.folder.files(stored, tables.SUFFIXES)
        else:
            found = list(filter(conll.may_be_conll, self.folder.files(stored)))
            found = [file for file in found if documents.suffix(file) in conll.SUFFIXES] or found
        if not found:
            raise UserError(f"{self.folder.path} has {split} in another format than {self._first}.")
        if (formats := list(dict.fromkeys(documents.suffix(file)[1:] for file in found)))[1:]:
            raise UserError(f"{self.folder.path} has {split} as {' and '.join(formats)}. Keep one.")
        return found

    def source_fingerprint(self, split: str) -> str:
        tags = self._tags  # The training set decides them for every split.
        reading = [vars(self._layout), tags.form and tags.form.pattern, tags.outside, [*tags.names]]
        return settings.fingerprint([super().source_fingerprint(split), reading])

    @functools.cached_property
    def declaration(self) -> Declaration:  # type: ignore[override]
        given, labels, layout = self._columns, self._tags.labels, self._layout
        metrics = given.metrics or (
            tuple(ENTITY_METRICS) if marks_entities(labels) else ("accuracy",)
        )
        TaggingKind().metrics_named(metrics, labels)
        if isinstance(layout, ConllColumns):
            text, label = str(layout.word + 1), layout.attribute or str((layout.tag or 0) + 1)
        else:
            text, label = layout.words, layout.tags
        used = dataclasses.replace(given, text=(text,), label=label, kind=TaggingKind.name)
        return Declaration(
            self.folder.name, TaggingKind.name, labels, given.prefix or "", metrics=metrics,
            remark=f"{self.folder.name} is scored on its test split." * self._test_stands_in,
            columns={field: value for field, value in vars(used).items() if value is not None},
        )  # fmt: skip

    def read(self, split: str, warnings: ReadWarnings) -> Iterator[Example]:
        if split == "validation" and self._test_stands_in:
            cause = "there is no validation split, so the test split stands in"
            warnings.add(cause, self.files(split)[0])
        withheld = split == "test" and not any(
            any(example.labels) for *_, example in self._examples(split, ReadWarnings())
        )
        for file, number, example in self._examples(split, warnings):
            if not (withheld or any(example.labels)):
                warnings.add("unlabelled sentences left out", file, number)
                continue
            for tag in sorted({*example.known_labels} - self.declaration.label_numbers.keys()):
                cause = f"sentences with {printable(tag[:40])!r}, which the training set lacks"
                warnings.add(cause, file, number)
            yield example

    def _examples(
        self, split: str, warnings: ReadWarnings
    ) -> Iterator[tuple[epath.Path, int, Example]]:
        read = functools.cache(self._tags.read)
        for file, (number, words, written) in self._sentences(split, warnings):
            try:
                yield file, number, Example(words, tuple(map(read, written)))
            except ValueError as error:
                warnings.add(f"sentences skipped for {error}", file, number)

    def _sentences(
        self, split: str, warnings: ReadWarnings
    ) -> Iterator[tuple[epath.Path, Sentence]]:
        for file in self.files(split):
            if isinstance(layout := self._layout, ConllColumns):
                layout = layout.of_file(file, self.encoding, may_lack_tags=split == "test")
            yield from ((file, one) for one in layout.sentences(file, self.encoding, warnings))

    @functools.cached_property
    def _columns(self) -> Columns:
        """A column's number, and the names of tags' numbers, mean nothing in another folder."""
        before = self._remembered.by_task.get(self.folder.name, Columns())
        return self.given.over(before)

    @functools.cached_property
    def _layout(self) -> ConllColumns | ListColumns:
        find = ListColumns.find if self._are_lists else ConllColumns.find
        text = next(iter(self._columns.text or ()), None)
        return find(self.files(self._first)[0], self.encoding, text, self._columns.label)

    @functools.cached_property
    def _tags(self) -> TagSet:
        warnings, file = ReadWarnings(), self.files(self._first)[0]
        sentences = self._sentences(self._first, warnings)
        counts = collections.Counter(tag for _, one in sentences for tag in one.tags)
        if not counts:
            raise UserError("\n".join([f"{file} has no sentences.", *warnings.messages()]))
        published: Sequence[str] = ()
        if isinstance(self._layout, ListColumns):
            published = self.folder.label_names.get(self._layout.tags, ())
        return TagSet.of(counts, self.given.names or published or self._columns.names or (), file)


def _opened(path: epath.Path) -> DataFolder:
    """Among CoNLL files alone, a name such as wnut17train.conll is clear enough."""
    folder = DataFolder.at(path)
    more = [file for file in folder.unsplit if documents.suffix(file) in conll.SUFFIXES]
    if not more or folder.files("train"):
        return folder
    again = DataFolder.of(path, sorted([*more, *itertools.chain(*folder.splits.values())]))
    return again if again.splits.keys() > folder.splits.keys() else folder


def _one_of_each_format(files: Sequence[epath.Path]) -> list[epath.Path]:
    return list({documents.suffix(file): file for file in reversed(files)}.values())


def _has_lists(file: epath.Path, given: Columns, encoding: Encoding) -> bool:
    text = next(iter(given.text or ()), None)
    is_table = documents.suffix(file) in tables.SUFFIXES
    return is_table and list_columns.has_lists(file, encoding, text, given.label)

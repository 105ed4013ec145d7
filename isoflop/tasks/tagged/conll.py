"""CoNLL files: a word a line with its tags in columns, and an empty line after each sentence."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Self

from etils import epath

from isoflop.data.readers import documents, tables
from isoflop.data.readers.tables import normal
from isoflop.data.readers.text_files import Encoding, ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.tables.columns import flag, has_label
from isoflop.tasks.tagged.conll_lines import TAG_HEADER, Sample, are_numbers, blocks_of, read_lines
from isoflop.tasks.tagged.tags import Sentence, entity_form

SUFFIXES = (".conll", ".conllu", ".conll03", ".iob", ".iob2", ".bio", ".bioes", ".bmes", ".ner")

_CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # In CoNLL-U, "1-2" spans words and "1.1" is an ellipsis.


@dataclasses.dataclass(frozen=True)
class ConllColumns:
    """How many columns a file has, and which of them, from 0, hold the word and the tag.

    Attributes:
        tag: None in a test file that withholds them.
        attribute: the tag is the value of this key in a cell such as "SpaceAfter=No|NER=B-PER".
        names: of the word's and the tag's columns, if the file has a header.
    """

    width: int
    word: int
    tag: int | None
    attribute: str | None = None
    names: tuple[str, ...] = ()

    @classmethod
    def find(
        cls, file: epath.Path, encoding: Encoding | None, text: str | None, tag: str | None
    ) -> Self:
        """Takes the columns that `text` and `tag` name, or else the only ones that can be meant."""
        sample = Sample.of(file, encoding)
        sample.require_sentences()
        columns = sample.columns
        is_conll_u = sample.width == len(_CONLL_U) and are_numbers(columns[0])
        names = _CONLL_U if is_conll_u else sample.header
        entities = [n for n, one in enumerate(columns) if entity_form(collections.Counter(one))]
        word = sample.column(text, names, "text") if text else None
        if tag and is_conll_u and any(f"{tag}=" in cell for cell in columns[-1]):
            return cls(sample.width, 1 if word is None else word, sample.width - 1, tag)
        places = [sample.column(tag, names, "label")] if tag else [3] if is_conll_u else entities
        free = [n for n, column in enumerate(columns) if n != word and not are_numbers(column)]
        if word is None:
            word = sample.first_words(but=places)
        if (sample.width, word, places) == (4, 0, [2, 3]):  # CoNLL-2003's chunks, then entities.
            places = [3]
        # Tags that are numbers are taken only if nothing else is left.
        named = [
            n for n, name in enumerate(names[: sample.width]) if TAG_HEADER.fullmatch(normal(name))
        ]
        places = [n for n in places or named or free if n != word] or [
            *range(word + 1, sample.width)
        ]
        if len(places) != 1:
            flags = "  or  ".join(flag("label", str(n + 1)) for n in places or [0])
            raise UserError(f"{sample.listing()} Say which has the tags: {flags}")
        named_as = tuple(sample.names[n] for n in (word, *places)) if sample.names else ()
        return cls(sample.width, word, places[0], names=named_as)

    @classmethod
    def of_words(cls, file: epath.Path, encoding: Encoding | None) -> Self:
        """Returns the layout for reading only the words, of a file that need have no tags."""
        sample = Sample.of(file, encoding)
        return cls(sample.width, sample.first_words(), None)

    def of_file(self, file: epath.Path, encoding: Encoding | None, may_lack_tags: bool) -> Self:
        """Returns this layout for another file, which must have the same columns or names."""
        sample = Sample.of(file, encoding)
        if self.names and {*self.names} <= {*sample.names}:
            sample.require_sentences()
            word, tag = map(sample.names.index, self.names)
            return dataclasses.replace(self, width=sample.width, word=word, tag=tag)
        if may_lack_tags and self.word < sample.width == self.tag == self.width - 1:
            return dataclasses.replace(self, width=sample.width, tag=None)
        if sample.blocks and sample.width != self.width:
            raise UserError(f"{sample.listing()} The training set has {self.width}.")
        if sample.blocks:
            sample.require_sentences()
        return self

    def sentences(
        self, file: epath.Path, encoding: Encoding | None, warnings: ReadWarnings
    ) -> Iterator[Sentence]:
        """Yields the file's sentences. One with a line that does not fit is counted and skipped."""
        for rows in blocks_of(read_lines(file, encoding), self.width):
            while rows and self._is_comment(rows[0][1]):
                del rows[0]
            if odd := next((n for n, cells in rows if len(cells) != self.width), None):
                cause = f"sentences skipped for a line without {self.width} columns"
                warnings.add(cause, file, odd)
                continue
            for run in self._runs(rows):
                words, tags = zip(*((c[self.word], self._tag_in(c)) for _, c in run), strict=True)
                yield Sentence(run[0][0], words, tags)

    def _is_comment(self, cells: Sequence[str]) -> bool:
        """ "#" may be a word too, or start one."""
        if not cells[0].startswith("#"):
            return False
        if self.word:
            return True
        is_metadata = cells[0] == "#" and ("=" in cells or "=" in cells[-1] or "newpar" in cells)
        is_hashtag = len(cells) == 1 and cells[0][1:].isalnum()
        return is_metadata or (len(cells) != self.width and not is_hashtag)

    def _runs(self, rows: list[tuple[int, list[str]]]) -> Iterator[list[tuple[int, list[str]]]]:
        """Where words are numbered, a sentence starts with 1, even if its empty line was lost."""
        run: list[tuple[int, list[str]]] = []
        for number, cells in rows:
            if self.word == 1 and run and cells[0] == "1" and run[-1][1][0] not in ("0", "1"):
                yield run
                run = []
            if not (self.width == len(_CONLL_U) and self.word and _NO_WORD.fullmatch(cells[0])):
                run.append((number, cells))
        yield from [run] if run else []

    def _tag_in(self, cells: Sequence[str]) -> str:
        if self.tag is None or not self.attribute:
            return "_" if self.tag is None else cells[self.tag]
        pairs = (pair.partition("=") for pair in cells[self.tag].split("|"))
        return next((value for key, _, value in pairs if key == self.attribute), "_")


def is_conll(file: epath.Path, encoding: Encoding | None, plain_too: bool = True) -> bool:
    """By its suffix, or its columns of single words with entities or, `plain_too`, any tags."""
    if (suffix := documents.suffix(file)) in SUFFIXES or not may_be_conll(file):
        return suffix in SUFFIXES
    sample = Sample.of(file, encoding)
    rows = list(itertools.chain(*sample.blocks))
    if sample.width < 2 or not rows or len(rows) < 0.8 * sample.lines:
        return False
    # Lines of text with equally many words are no columns.
    is_tabbed = sample.tabbed >= 0.8 * sample.lines
    if 2 * sum(" " in "".join(cells) for cells in rows) > len(rows) or (
        suffix in tables.SUFFIXES
        and sample.width > 2
        and not is_tabbed
        and has_label(sample.header)
    ):
        return False
    counts = list(map(collections.Counter, sample.columns))
    in_sentences = 1 < len(sample.blocks) < len(rows) / 1.5
    if any("O" in column and entity_form(column) for column in counts):
        return in_sentences or not has_label(sample.header)
    has_columns = is_tabbed or (sample.width == 2 and suffix not in tables.SUFFIXES)
    is_table = has_label((*sample.header, *rows[0])) and not any(map(entity_form, counts))
    return plain_too and has_columns and in_sentences and not is_table


def may_be_conll(file: epath.Path) -> bool:
    """Whether its suffix allows it: it is text, and not JSON."""
    return documents.suffix(file) not in {*tables.SUFFIXES} - {*tables.DELIMITED}

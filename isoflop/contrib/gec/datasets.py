"""The error correction tasks. An encoder tags their sentences, and a decoder rewrites them."""

import abc
import dataclasses
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, Self

from etils import epath

from isoflop import UserError
from isoflop.contrib.gec import annotated, synthetic
from isoflop.contrib.gec.annotated import Annotated
from isoflop.contrib.gec.edits import plain_text
from isoflop.extend import Settings, fingerprint, suggest
from isoflop.extend.data import (
    Corpus,
    Declaration,
    Example,
    FileDataset,
    ReadWarnings,
    files_named_for,
    path_of,
    split_files,
    split_sentences,
    suffix,
)

PREFIX = "correct:"

_EDIT_METRICS = ("f05", "precision", "recall")
_TRAINING_FILES = (
    "gec/*/*train*.m2", "gec/*/m2/*train*.m2", "gec/cweb/*dev.m2", "gec/jfleg/dev.src"
)  # fmt: skip
_FEWEST_WORDS, _MOST_SCORED = 5, 2000


@dataclasses.dataclass(frozen=True)
class Corrections(Settings):
    """Which sentences a correction task trains on. All but the first field are gec_synthetic's.

    Attributes:
        only_errorful: leave out those that need no correction.
        clean_text: files, folders or globs of good English.
        sentences: use only the first so many.
        most_words: pass over longer sentences.
        error_rate: for each word. A sentence gets at least one.
        weights: of the kinds of error, where they differ from the usual ones.
    """

    only_errorful: bool = False
    clean_text: tuple[str, ...] | None = None
    sentences: int | None = None
    most_words: int = 50
    error_rate: float = 0.08
    weights: dict[str, float] | None = None
    seed: int = 0

    def check(self) -> None:
        self.require_positive("sentences", "most_words")
        self.require("error_rate", 0 <= self.error_rate <= 1, "from 0 to 1")
        known = list(synthetic.MISTAKES)
        if kind := min((self.weights or {}).keys() - known, default=None):
            raise UserError(
                f"Corrections.weights: no error is called {kind!r}.{suggest(kind, known)} There "
                f"are {', '.join(known)}."
            )
        weights = self.all_weights.values()
        self.require("weights", min(weights) >= 0 < max(weights), "0 or more, and not all 0")

    @property
    def all_weights(self) -> dict[str, float]:
        usual = {kind: weight for kind, (_, weight) in synthetic.MISTAKES.items()}
        return usual | (self.weights or {})


_AS_THEY_ARE = Corrections()


def _options_in(catalog: Any) -> Corrections:
    options = catalog.corrections or _AS_THEY_ARE
    catalog.require("corrections", isinstance(options, Corrections), "a Corrections")
    return options


def _declared(name: str, metrics: tuple[str, ...], size: int | None = None) -> Declaration:
    sizes = {"validation": size} if size else None
    return Declaration(name, "correction", prefix=PREFIX, metrics=metrics, sizes=sizes)


class CorrectionTask(FileDataset):
    """Each different correction of a sentence is trained on, and it is scored against them all."""

    reads_own_files = False  # Or else published ones, to which ENCODING does not apply.

    def __init__(self, data_dir: str | None = None, options: Corrections = _AS_THEY_ARE) -> None:
        self.data_dir, self.options = data_dir, options

    @classmethod
    def from_catalog(cls, catalog: Any) -> Self:
        task = cls(catalog.data_dir, _options_in(catalog))
        task.encoding = catalog.encoding if task.reads_own_files else task.encoding
        return task

    @abc.abstractmethod
    def sentences(self, split: str, warnings: ReadWarnings) -> Iterator[Annotated]: ...

    def source_fingerprint(self, split: str) -> str:
        errorful = split == "train" and self.options.only_errorful
        return fingerprint([super().source_fingerprint(split), errorful])

    def read(self, split: str, warnings: ReadWarnings) -> Iterator[Example]:
        for sentence in self.sentences(split, warnings):
            target = sentence.as_target()
            source, references = target["source"], target["references"]
            if split != "train":
                yield Example((source,), (references[0],), about={"target": target})
                continue
            for reference, edits in dict(zip(references, target["edits"], strict=True)).items():
                if source and not (self.options.only_errorful and reference == source):
                    own = target | {"references": [reference], "edits": [edits]}
                    yield Example((source,), (reference,), about={"target": own})


class _FromFiles(CorrectionTask):
    @abc.abstractmethod
    def sources(self, split: str) -> Sequence[epath.Path]:
        """M2 files, and files of sentences whose references are beside them."""

    def files(self, split: str) -> Sequence[epath.Path]:
        sources = self.sources(split)
        parallel = itertools.filterfalse(annotated.is_m2, sources)
        return [*sources, *itertools.chain(*map(annotated.references_beside, parallel))]

    def sentences(self, split: str, warnings: ReadWarnings) -> Iterator[Annotated]:
        encoding = self.encoding if self.reads_own_files else None
        for file in self.sources(split):
            yield from annotated.read_annotated(file, warnings, encoding)


class _Benchmark(_FromFiles):
    """All train on the same files."""

    scored_on: tuple[str, ...]
    where_to_get: str

    def sources(self, split: str) -> Sequence[epath.Path]:
        patterns = _TRAINING_FILES if split == "train" else self.scored_on
        root = path_of(self.data_dir or "")
        globs = [pattern + end for pattern in patterns for end in ("", ".gz") if self.data_dir]
        found = {file for glob in globs for file in root.glob(glob)}
        found = {file for file in found if not _has_copy_in(found, file)}
        if not found:
            place = self.data_dir or "DATA_DIR, which is not set"
            hint = "" if split == "train" else f" {self.where_to_get}"
            raise UserError(
                f"{self.declaration.name} needs {' or '.join(patterns)} in {place}.{hint}"
            )
        return sorted(found)[: None if split == "train" else 1]


def _has_copy_in(files: set[epath.Path], file: epath.Path) -> bool:
    """A file may be there unzipped too, and W&I comes both by level and whole."""
    whole = file.with_name(re.sub(r"^[ABC]\.train", "ABC.train", file.name))
    return bool({file.with_suffix(""), whole} & (files - {file}))


class Conll14(_Benchmark):
    about = "Learners' essays, corrected by two annotators."
    where_to_get = "CoNLL-2014's test set is at comp.nus.edu.sg/~nlp/conll14st.html."
    declaration = _declared("gec_conll14", _EDIT_METRICS, 1312)
    scored_on = ("gec/conll14/*test*.m2", "gec/conll14/official-2014.combined.m2")


class Jfleg(_Benchmark):
    about = "Learners' sentences, each made fluent four times."
    where_to_get = "JFLEG is at github.com/keisks/jfleg."
    declaration = _declared("gec_jfleg", ("gleu",), 747)
    scored_on = ("gec/jfleg/test.src",)


class CorrectionFolder(_FromFiles):
    """A user's train.m2 and dev.m2, or train.src with train.ref0 and so on."""

    reads_own_files = True

    def __init__(self, folder: epath.Path, catalog: Any) -> None:
        super().__init__(None, _options_in(catalog))
        self._folder, self.encoding = folder, catalog.encoding
        self.declaration = _declared(folder.resolve().name, (*_EDIT_METRICS, "gleu"))
        self.splits = tuple(s for s in ("train", "validation", "test") if self.sources(s))
        if self.splits[:2] != ("train", "validation"):
            raise UserError(
                f"{folder} needs train and validation (or dev) as .m2, or as .src with .tgt or "
                ".ref0, .ref1 and so on."
            )

    @staticmethod
    def is_at(folder: epath.Path) -> bool:
        files = [*files_named_for(folder, "train"), *files_named_for(folder, "validation")]
        return any(re.fullmatch(r"\.(m2|ref\d+)", suffix(file)) for file in files)

    def sources(self, split: str) -> Sequence[epath.Path]:
        files = split_files(self._folder, split)
        return list(filter(annotated.is_m2, files)) or list(filter(annotated.is_source, files))


class Synthetic(CorrectionTask):
    about = "Errors made on purpose in the text that Corrections.clean_text names."
    declaration = _declared("gec_synthetic", _EDIT_METRICS)
    reads_own_files = True

    def files(self, split: str) -> Sequence[epath.Path]:
        return self._corpus().files(split)

    def source_fingerprint(self, split: str) -> str:
        options = dataclasses.replace(self.options, clean_text=None)
        return fingerprint([super().source_fingerprint(split), options])

    def sentences(self, split: str, warnings: ReadWarnings) -> Iterator[Annotated]:
        options, weights = self.options, self.options.all_weights
        count = options.sentences if split == "train" else _MOST_SCORED
        for number, words in enumerate(itertools.islice(self._clean(split, warnings), count)):
            chance = random.Random(f"{options.seed} {split} {number}")
            wrong = synthetic.with_errors(words, options.error_rate, weights, chance)
            yield Annotated.between(wrong, [words])

    def _clean(self, split: str, warnings: ReadWarnings) -> Iterator[list[str]]:
        """Whole sentences, and so no headings or lists."""
        uncased = True  # Until the corpus shows a capital.
        for document in self._corpus().read(split, warnings):
            uncased = uncased and document.texts[0].islower()
            for line in document.texts[0].splitlines():
                for sentence in map(str.strip, split_sentences(line)):
                    whole = (uncased or sentence[:1].isupper()) and sentence.endswith(tuple(".?!"))
                    words = plain_text.split_words(sentence.replace("’", "'")) if whole else []
                    if _FEWEST_WORDS <= len(words) <= self.options.most_words:
                        yield words

    def _corpus(self) -> Corpus:
        if not self.options.clean_text:
            raise UserError(
                "gec_synthetic needs clean text. Pass --gin.Corrections.clean_text=FILES."
            )
        return Corpus(self.options.clean_text, self.encoding, text_documents="paragraphs")

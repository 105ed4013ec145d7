"""Finds data by name or path, and hands it out as token stores."""

import dataclasses
import importlib
import logging
import math
import sys
from collections.abc import Sequence

from etils import epath

from isoflop import storage
from isoflop.data.store import MANIFEST_NAME, TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.data.vocabulary_training import BYTE_VOCABULARY_SIZE, VocabularyKind, VocabularyRecipe
from isoflop.errors import UserError, suggest
from isoflop.settings import Settings
from isoflop.tasks import glue, movie_reviews, preparation, universal_dependencies
from isoflop.tasks.corpus import C4, Corpus
from isoflop.tasks.dataset import Dataset
from isoflop.tasks.workers import Workers

logger = logging.getLogger(__name__)

BUILT_IN = {
    dataset.declaration.name: dataset
    for dataset in (
        C4,
        glue.Sst2,
        universal_dependencies.UdPos,
        movie_reviews.ImdbReviews,
        movie_reviews.RottenTomatoes,
        movie_reviews.MissingWords,
        movie_reviews.SwappedWords,
    )
}


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A folder written by `isoflop prepare`, with a token store for each split."""

    folder: epath.Path

    @classmethod
    def at(cls, name: str) -> "Prepared | None":
        folder = storage.path_of(name)
        return cls(folder) if (folder / "train" / MANIFEST_NAME).exists() else None

    def store(self, split: str, vocabulary: Vocabulary) -> TokenStore:
        if not (self.folder / split / MANIFEST_NAME).exists():
            raise UserError(f"{self.folder} has no split {split!r}.")
        store = TokenStore(self.folder / split)
        if store.about["vocabulary"] != vocabulary.fingerprint:
            raise UserError(
                f"{self.folder} was prepared with another vocabulary than this run's. Prepare it "
                "again with the run's VOCABULARY."
            )
        return store


Source = Dataset | Prepared
# Paths, folders and globs, or one name. A mixture gives each of its corpora a weight.
CorpusNames = tuple[str, ...] | dict[str, float]


@dataclasses.dataclass(frozen=True)
class Catalog(Settings):
    """Where data comes from.

    Attributes:
        data_dir: holds benchmarks in their publishers' layouts.
        modules: Python modules that add seqio Tasks when imported.
        vocabulary: a SentencePiece model, or a folder with one. By default one is trained.
        vocabulary_size: of a trained vocabulary, special tokens and sentinels included. This and
            the fields after it make up a VocabularyRecipe.
    """

    data_dir: str | None = None
    modules: tuple[str, ...] | None = None
    vocabulary: str | None = None
    vocabulary_size: int = 32_100
    vocabulary_kind: VocabularyKind = "unigram"
    byte_fallback: bool = True
    vocabulary_sample: int | None = None

    def check(self) -> None:
        if self.vocabulary_kind == "bytes":  # It has one size, which FLOP counts must see.
            object.__setattr__(self, "vocabulary_size", BYTE_VOCABULARY_SIZE)

    def task(self, name: str) -> Source:
        if source := self._named(name):
            return source
        known = [*BUILT_IN, *self.user_tasks()]
        raise UserError(
            f"There is no task named {name!r}.{suggest(name, known)} `isoflop tasks` lists them; "
            "for your own, set MIXTURE_OR_TASK_MODULE."
        )

    def named_or_corpus(self, task: str | None, corpus: CorpusNames | None) -> Source:
        """`corpus` has paths, folders and globs, or one name."""
        if task:
            return self.task(task)
        if isinstance(corpus, dict):
            raise UserError("CORPUS is a mixture, and this reads one corpus. Name one of them.")
        if not corpus or not all(name.strip() for name in corpus):
            raise UserError(
                "No data is named. Pass --gin.CORPUS= with a file, a folder or a glob, or "
                "--gin.MIXTURE_OR_TASK_NAME= with a task."
            )
        return (len(corpus) == 1 and self._named(corpus[0])) or Corpus(corpus)

    def mixture(self, task: str | None, corpus: CorpusNames | None) -> list[tuple[Source, float]]:
        """Each corpus with its weight. What is not a mixture is one corpus."""
        if task or not corpus or not isinstance(corpus, dict):
            return [(self.named_or_corpus(task, corpus or None), 1.0)]
        for name, weight in corpus.items():
            if not (isinstance(weight, int | float) and 0 < weight < math.inf):
                raise UserError(f"CORPUS: the weight of {name} must be above 0, not {weight!r}.")
        return [(self.named_or_corpus(None, (n,)), float(corpus[n])) for n in sorted(corpus)]

    def vocabulary_for(self, mixture: Sequence[tuple[Source, float]]) -> Vocabulary:
        if self.vocabulary is not None:
            return Vocabulary.load(self.vocabulary)
        texts: list[tuple[Dataset, float]] = []
        for source, weight in mixture:
            if isinstance(source, Prepared):
                return Vocabulary.load(source.folder / "train")
            texts.append((source, weight))
        recipe = VocabularyRecipe(
            self.vocabulary_size, self.vocabulary_kind, self.byte_fallback, self.vocabulary_sample
        )
        return preparation.vocabulary_of(texts, recipe)

    def user_tasks(self) -> list[str]:
        """Imports the user's modules, and names the seqio Tasks there now are."""
        for module in self.modules or ():
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                raise UserError(
                    f"MIXTURE_OR_TASK_MODULE: {error}. Give a module's name, without .py, that "
                    "is in the current folder, beside a gin file or on PYTHONPATH."
                ) from error
        if sys.modules.get("seqio") is None:
            return []
        from isoflop.tasks import seqio_bridge

        return seqio_bridge.task_names()

    def _named(self, name: str) -> Source | None:
        users = self.user_tasks()
        if name in BUILT_IN:
            return BUILT_IN[name](self.data_dir)
        if name in users:
            from isoflop.tasks import seqio_bridge

            return seqio_bridge.SeqioDataset(name)
        return Prepared.at(name)


def open_store(
    source: Source,
    split: str,
    vocabulary: Vocabulary,
    *,
    labelled: bool | None = None,
    workers: Workers | None = None,
) -> TokenStore:
    """Prepares the store if need be, and repeats what was noted while it was made.

    `labelled` says whether a labelled task is wanted, or a corpus; None takes either.
    """
    if isinstance(source, Prepared):
        store = source.store(split, vocabulary)
    else:
        store = preparation.store_of(source, split, vocabulary, workers)
    name = store.about["name"]
    if labelled and store.about["kind"] == "corpus":
        raise UserError(f"{name} is a corpus, and has no labels to learn.")
    if labelled is False and store.about["kind"] != "corpus":
        raise UserError(f"{name} is a labelled task, and pretraining needs a corpus.")
    for note in store.about["notes"]:
        logger.warning("%s (%s): %s", name, split, note)
    return store

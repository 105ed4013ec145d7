"""Measures a corpus's training split in one pass, with its parts side by side."""

import array
import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from isoflop.corpus import reading_ease
from isoflop.corpus.overlap import Ngram, ValidationSet, ngrams
from isoflop.corpus.reading_ease import TextCounts
from isoflop.data.dataset import Dataset
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.store import Field
from isoflop.data.workers import Workers
from isoflop.errors import UserError

# A crawl's distinct words have no bound, so counting stops soon after this many have been read.
_WORDS_FOR_TYPES = 50_000_000


class CorpusStatistics(NamedTuple):
    """`eases` has the reading ease of each document, in an array for each part."""

    figures: dict[str, Any]
    eases: list[Float[np.ndarray, " documents"]]


@dataclasses.dataclass
class _Measured:
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(3, np.int64))
    types: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    found: set[Ngram | str] = dataclasses.field(default_factory=set)

    @property
    def counts_types(self) -> bool:
        return TextCounts(*self.counts).words < _WORDS_FOR_TYPES


def profile(
    corpus: Dataset,
    tokens: Field,
    unknown_id: int,
    benchmarks: Mapping[str, Iterable[Sequence[str]]],
    ngram: int,
    workers: Workers,
) -> CorpusStatistics:
    validation_sets = {name: ValidationSet(data, ngram) for name, data in benchmarks.items()}
    queries = set().union(*(each.queries for each in validation_sets.values()))
    measure = functools.partial(_measure, queries, ngram)
    whole, eases = _Measured(), []
    for part, ease in workers.map("Measuring", measure, corpus.parts("train")):
        if whole.counts_types:
            whole.types.update(part.types)
        whole.counts += part.counts
        whole.found |= part.found
        eases.append(ease)

    counts = TextCounts(*whole.counts.tolist())
    if not counts.words:
        raise UserError("The corpus holds no word.")
    shares = np.array(list(whole.types.values())) / whole.types.total()
    figures = {
        "documents": len(tokens),
        "words": counts.words,
        "tokens": tokens.total,
        "tokens_per_word": tokens.total / counts.words,
        "unknown_rate": tokens.count(unknown_id) / tokens.total,
        "words_for_types": whole.types.total(),
        "types": len(whole.types),
        "type_token_ratio": len(whole.types) / whole.types.total(),
        "unigram_entropy": float(shares @ np.log2(1 / shares)),
        "reading_ease": counts.reading_ease,
        "benchmarks": {name: each.overlap(whole.found) for name, each in validation_sets.items()},
    }
    return CorpusStatistics(figures, eases)


def _measure(
    queries: Set[Ngram | str], ngram: int, part: Dataset
) -> tuple[_Measured, Float[np.ndarray, " documents"]]:
    measured, eases = _Measured(), array.array("f")
    for text in (example.texts[0] for example in part.read("train", ReadWarnings())):
        words = reading_ease.words_of(text)
        if measured.counts_types:
            measured.types.update(words)
        counts = reading_ease.count(text, words)
        measured.counts += counts
        eases.append(counts.reading_ease)
        if queries:
            measured.found.update(filter(queries.__contains__, (*words, *ngrams(words, ngram))))
    return measured, np.array(eases)

"""Metrics of corrected sentences, all in tokenised text.

A target has the "source", its "references", and for each of those the annotator's "edits".
"""

import collections
import functools
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from isoflop.contrib.gec import maxmatch
from isoflop.contrib.gec.maxmatch import Edit, EditCounts
from isoflop.extend.data import Metric, Units

Target = Mapping[str, Any]

_GLEU_ORDERS = range(1, 5)
_GLEU_DRAWS = 500


def edit_counts(targets: Sequence[Target], predictions: Sequence[str]) -> list[EditCounts]:
    annotations = [
        tuple(tuple(Edit(a, b, tuple(c)) for a, b, c in edits) for edits in target["edits"])
        for target in targets
    ]
    sources = [tuple(target["source"].split()) for target in targets]
    hypotheses = [tuple(text.split()) for text in predictions]
    return list(maxmatch.counts_by_sentence(sources, annotations, hypotheses))


def edit_scores(targets: Sequence[Target], predictions: Sequence[str]) -> dict[str, float]:
    total = functools.reduce(EditCounts.plus, edit_counts(targets, predictions))
    return {name: getattr(total, name) for name in ("precision", "recall", "f05")}


def _of_edits(name: str) -> Metric:
    return Metric(edit_counts, lambda counts: getattr(EditCounts(*counts.sum(axis=0)), name))


def _gleu_counts(targets: Sequence[Target], predictions: Sequence[str]) -> list[list[list[int]]]:
    """A row for each of a sentence's references, with their number first."""
    most = max(len(target["references"]) for target in targets)
    units = []
    for target, prediction in zip(targets, predictions, strict=True):
        source, ours, rows = _ngrams(target["source"]), _ngrams(prediction), []
        for theirs in map(_ngrams, target["references"]):
            row = [len(target["references"]), ours[0].total(), theirs[0].total()]
            for old, new, right in zip(source, ours, theirs, strict=True):
                unmended = sum(count for gram, count in (new & old).items() if gram not in right)
                row += [max((new & right).total() - unmended, 0), new.total()]
            rows.append(row)
        units.append(rows + rows[:1] * (most - len(rows)))
    return units


def _ngrams(text: str) -> list[collections.Counter[tuple[str, ...]]]:
    words = text.split()
    shifted = [words[n - 1 :] for n in _GLEU_ORDERS]
    return [collections.Counter(zip(*shifted[:n], strict=False)) for n in _GLEU_ORDERS]


def _corpus_gleu(counts: Units) -> float:
    """The mean over draws of one reference for each sentence (Napoles et al. 2016)."""
    drawn = (_draws(len(counts)) * counts[:, 0, 0]).astype(int)
    totals = sum((drawn == n) @ counts[:, n, 1:].astype(float) for n in range(counts.shape[1]))
    totals = np.asarray(totals)[np.all(totals, axis=1)]  # The others score 0.
    brevity = np.minimum(0, 1 - totals[:, 1] / totals[:, 0])
    precision = np.log(totals[:, 2::2] / totals[:, 3::2]).mean(axis=1)
    return 100 * np.exp(brevity + precision).sum() / _GLEU_DRAWS


@functools.lru_cache(maxsize=2)
def _draws(sentences: int) -> Float[np.ndarray, "draws sentences"]:
    """With the seeds of JFLEG's script, so that its scores come out to the last digit."""
    chances = (random.Random(101 * draw) for draw in range(_GLEU_DRAWS))
    return np.array([[chance.random() for _ in range(sentences)] for chance in chances])


METRICS = {name: _of_edits(name) for name in ("f05", "precision", "recall")} | {
    "gleu": Metric(_gleu_counts, _corpus_gleu, resamples=200)
}

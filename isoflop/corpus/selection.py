"""Selects a corpus's hardest or easiest documents, as Agrawal and Singh (2023) compare them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, Int

from isoflop.data.dataset import Dataset
from isoflop.data.readers import c4_format
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.workers import Workers
from isoflop.errors import UserError


def choose(
    eases: Float[np.ndarray, " documents"],
    lengths: Int[np.ndarray, " documents"],
    budget: float,
    hardest: bool,
) -> Bool[np.ndarray, " documents"]:
    """Whole documents from one end of the scale, until the next would pass the token budget."""
    ranked = np.argsort(eases if hardest else -eases, kind="stable")
    ranked = ranked[~np.isnan(eases[ranked])]
    totals = lengths[ranked].cumsum()
    if not totals[0] <= budget <= totals[-1]:
        raise UserError(
            f"--tokens must be from {totals[0]:,}, which the first document has, to "
            f"{totals[-1]:,}, which all have together."
        )
    chosen = np.zeros(len(eases), bool)
    chosen[ranked[totals <= budget]] = True
    return chosen


def select(
    corpus: Dataset,
    eases: Sequence[Float[np.ndarray, " documents"]],
    lengths: Int[np.ndarray, " documents"],
    budget: float,
    hardest: bool,
    output: epath.Path,
    workers: Workers,
) -> dict[str, Any]:
    """Writes the chosen documents as training shards, and describes them."""
    ease = np.concatenate(eases)
    chosen = choose(ease, lengths, budget, hardest)
    by_part = np.split(chosen, np.cumsum([len(part) for part in eases])[:-1])
    parts = list(zip(itertools.count(), corpus.parts("train"), by_part))
    workers.for_each("Writing", functools.partial(_write, output), parts)
    return {
        "documents": int(chosen.sum()),
        "tokens": int(lengths[chosen].sum()),
        "lowest_reading_ease": float(ease[chosen].min()),
        "highest_reading_ease": float(ease[chosen].max()),
    }


def _write(folder: epath.Path, piece: tuple[int, Dataset, Bool[np.ndarray, " documents"]]) -> None:
    number, part, chosen = piece
    examples = itertools.compress(part.read("train", ReadWarnings()), chosen)
    c4_format.write_shard(folder, "train", number, ({"text": e.texts[0]} for e in examples))

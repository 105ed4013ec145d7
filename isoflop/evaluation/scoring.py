"""Scores a model on a split: each example once, whatever the batch size."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from isoflop import storage
from isoflop.data.batching import HostBatch, Rows, ordered_batches
from isoflop.data.examples import UNLABELLED, ExampleRows
from isoflop.data.store import TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.metrics import METRICS
from isoflop.objectives.base import Batch
from isoflop.objectives.downstream import DownstreamObjective
from isoflop.objectives.learner import Learner, Params, example_keys
from isoflop.training import sharding
from isoflop.training.tally import Sums, Tally

_RESAMPLES = 500


@dataclasses.dataclass(frozen=True)
class Scores:
    """Label names for each example: one, or one for each scored word."""

    targets: Sequence[Sequence[str]]
    predictions: Sequence[Sequence[str]]
    per_word: bool
    loss: float

    def value(self, metric: str) -> float:
        return METRICS[metric](*self._flat)

    def standard_error(self, metric: str) -> float:
        """From a bootstrap over whole examples, since a sentence's words fail together."""
        count, chance = len(self.targets), np.random.default_rng(0)
        owners = np.repeat(np.arange(count), [len(labels) for labels in self.targets])
        draws = (
            np.bincount(chance.integers(count, size=count), minlength=count)
            for _ in range(_RESAMPLES)
        )
        return float(np.std([METRICS[metric](*self._flat, draw[owners]) for draw in draws], ddof=1))

    def write_predictions(self, file: epath.Path) -> None:
        which = slice(None) if self.per_word else 0
        lines = (
            {"target": target[which], "prediction": guess[which]}
            for target, guess in zip(self.targets, self.predictions, strict=True)
        )
        storage.write_atomically(file, "".join(json.dumps(line) + "\n" for line in lines))

    @functools.cached_property
    def _flat(self) -> tuple[np.ndarray, np.ndarray]:
        names = [name for rows in (self.targets, self.predictions) for row in rows for name in row]
        targets, predictions = np.split(np.unique(names, return_inverse=True)[1], 2)
        return targets, predictions


def score(
    learner: Learner,
    params: Params,
    vocabulary: Vocabulary,
    store: TokenStore,
    rows: ExampleRows,
    batch_size: int,
    max_examples: int | None = None,
) -> Scores:
    """Predicts the labels of the first `max_examples` examples, or of all."""
    objective = learner.objective
    assert isinstance(objective, DownstreamObjective)
    count = min(len(store), max_examples or len(store))
    predictions, loss = predict(learner, params, vocabulary, rows, batch_size, count)
    targets = [
        [objective.labels[label] for label in store["labels"][index] if label != UNLABELLED]
        for index in range(count)
    ]
    return Scores(targets, predictions, store.about["kind"] == "tagging", loss)


def predict(
    learner: Learner,
    params: Params,
    vocabulary: Vocabulary,
    rows: ExampleRows,
    batch_size: int,
    count: int,
) -> tuple[list[list[str]], float]:
    """The label names of each of the first `count` examples, and their loss."""
    objective = learner.objective
    assert isinstance(objective, DownstreamObjective)
    predictions: list[list[str]] = [[] for _ in range(count)]
    tally = Tally()
    num_rows = int(np.searchsorted(rows.columns["example"], count))
    for batch, (sums, predicted) in _evaluated(learner, params, rows, batch_size, num_rows):
        tally.add(sums)
        for index in np.flatnonzero(batch["length"]):
            row = {name: column[index] for name, column in batch.items()}
            predictions[row["example"]] += objective.read(predicted[index], row, vocabulary)
    return predictions, tally.figures()["loss"]


def held_out_figures(
    learner: Learner, params: Params, rows: Rows, batch_size: int, count: int
) -> dict[str, float]:
    """The loss and the objective's metrics on the first `count` rows, corrupted in a fixed way."""
    tally = Tally()
    for _, (sums, _) in _evaluated(learner, params, rows, batch_size, count):
        tally.add(sums)
    return tally.figures()


def _evaluated(
    learner: Learner, params: Params, rows: Rows, batch_size: int, count: int
) -> Iterator[tuple[HostBatch, tuple[Sums, Any]]]:
    sharding.check_batch_size(batch_size)
    evaluate = _compiled(learner.with_model(dropout_rate=0))
    previous = None
    for number, batch in enumerate(ordered_batches(rows, batch_size, count)):
        started = batch, evaluate(params, batch, number * batch_size)
        if previous:  # The device works on this batch while the host reads the one before.
            yield jax.device_get(previous)
        previous = started
    if previous:
        yield jax.device_get(previous)


@functools.lru_cache(maxsize=32)
def _compiled(learner: Learner) -> Callable[[Params, HostBatch, int], tuple[Sums, Any]]:
    def evaluate(params: Params, batch: Batch, first: int) -> tuple[Sums, Any]:
        keys = example_keys(jax.random.key(0), first, len(batch["length"]))
        sums = Sums.of(learner.outcome(params, batch, keys))
        if isinstance(learner.objective, DownstreamObjective):
            return sums, learner.call(learner.objective.predict, params, batch, keys)
        return sums, None

    return jax.jit(evaluate, in_shardings=(sharding.replicated(), sharding.by_example(), None))

"""Scores a model on a split: each example once, whatever the batch size."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from isoflop import storage
from isoflop.data.batching import HostBatch, Rows, ordered_batches
from isoflop.data.examples import ExampleRows, Fields, reference_of
from isoflop.data.vocabulary import Vocabulary
from isoflop.metrics.labels import Grouped
from isoflop.objectives.base import Batch
from isoflop.objectives.downstream import DownstreamObjective
from isoflop.objectives.learner import Learner, Params, example_keys
from isoflop.objectives.text_to_text import TextToText
from isoflop.objectives.written_answers import answer_of, target_of
from isoflop.training import stopping
from isoflop.training.sharding import Placement
from isoflop.training.tally import Sums, Tally


@dataclasses.dataclass
class Answers:
    """What a model made of some examples.

    Attributes:
        target_scores: each target's log probability, from a model that writes.
    """

    targets: list[Any] = dataclasses.field(default_factory=list)
    predictions: list[Any] = dataclasses.field(default_factory=list)
    target_scores: list[float] = dataclasses.field(default_factory=list)
    loss: float = 0.0

    def write(self, file: epath.Path) -> None:
        lines = (
            {"target": target.label if isinstance(target, Grouped) else target, "prediction": guess}
            for target, guess in zip(self.targets, self.predictions, strict=True)
        )
        storage.write_atomically(file, "".join(json.dumps(line) + "\n" for line in lines))


def answer(
    learner: Learner,
    params: Params,
    vocabulary: Vocabulary,
    store: Fields,
    about: Mapping[str, Any],
    rows: ExampleRows,
    batch_size: int,
) -> Answers:
    """Predicts the examples of `store` that `rows` has. `about` has its kind and labels."""
    objective, answers, tally = learner.objective, Answers(), Tally()
    assert isinstance(objective, DownstreamObjective)

    def answered_rows() -> Iterator[dict[str, np.ndarray]]:
        for batch, (sums, predicted) in _evaluated(learner, params, rows, batch_size, len(rows)):
            tally.add(sums)
            for index in np.flatnonzero(batch["length"]):
                yield {name: column[index] for name, column in (batch | predicted).items()}

    owned = zip(rows.owners.tolist(), answered_rows(), strict=True)
    for example, group in itertools.groupby(owned, key=lambda pair: pair[0]):
        its_rows, reference = [row for _, row in group], reference_of(store, example)
        prediction = objective.read(its_rows, reference, vocabulary)
        if written := isinstance(objective, TextToText):
            prediction = answer_of(
                prediction, reference, about["kind"], about["labels"], vocabulary
            )
            answers.target_scores.append(float(its_rows[0]["target_score"]))
        answers.targets.append(target_of(reference, written))
        answers.predictions.append(prediction)
    answers.loss = tally.figures()["loss"]
    return answers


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
    """Every host gets every row's result. Its devices work on their share of the rows."""
    placement = Placement.holding(params)
    batch_size = placement.filled(batch_size)
    evaluate = _compiled(learner.with_model(dropout_rate=0), placement)
    previous = None
    for number, batch in enumerate(ordered_batches(rows, batch_size, count)):
        stopping.check()
        started = batch, evaluate(params, placement.put(batch), number * batch_size)
        if previous:  # The device works on this batch while the host reads the one before.
            yield jax.device_get(previous)
        previous = started
    if previous:
        yield jax.device_get(previous)


@functools.lru_cache(maxsize=32)
def _compiled(
    learner: Learner, placement: Placement
) -> Callable[[Params, Batch, int], tuple[Sums, Any]]:
    @placement.activations()
    def evaluate(params: Params, batch: Batch, first: int) -> tuple[Sums, Any]:
        params = placement.with_tables_gathered(params)
        keys = example_keys(jax.random.key(0), first, len(batch["length"]))
        sums = Sums.of(learner.outcome(params, batch, keys))
        if isinstance(learner.objective, DownstreamObjective):
            return sums, learner.call(learner.objective.predict, params, batch, keys)
        return sums, None

    return jax.jit(evaluate, out_shardings=placement.everywhere)

"""Real examples, as an objective corrupts them. `isoflop show` prints these."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from isoflop.data.batching import Rows, training_batches
from isoflop.data.vocabulary import Vocabulary
from isoflop.objectives import Batch, Shown
from isoflop.objectives.learner import Learner, Params, example_keys
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.sources import Source, open_store
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.workflows import jobs


class Preview(NamedTuple):
    """`stages` is the objective's `Outcome.shown`, with a row for each example."""

    objective: str
    stages: dict[str, Shown]
    vocabulary: Vocabulary


def of_jobs(pretrainings: Sequence[jobs.Pretraining], examples: int) -> Iterator[Preview]:
    """Each job's objective, with fresh weights, on the first job's corpus."""
    corpora, vocabulary = pretrainings[0].open_corpus()
    for job in pretrainings:
        run = job.plan(corpora, vocabulary)
        yield _preview(run.learner, None, run.rows, vocabulary, examples, job.training.seed)


def of_checkpoint(
    checkpoint: Checkpoint, catalog: Catalog, corpus: Source, examples: int
) -> Preview:
    """With trained weights, which matter where a generator makes the replacements."""
    vocabulary = jobs.vocabulary_of(checkpoint, catalog)
    store = open_store(corpus, "train", vocabulary, labelled=False)
    rows, learner = jobs.windows_as_trained(checkpoint, store), checkpoint.learner()
    params = jobs.params_of(checkpoint, learner, rows)
    return _preview(learner, params, rows, vocabulary, examples, seed=0)


def _preview(
    learner: Learner,
    params: Params | None,
    rows: Rows,
    vocabulary: Vocabulary,
    examples: int,
    seed: int,
) -> Preview:
    learner = learner.with_model(dropout_rate=0, fused_attention=False)

    def corrupted(params: Params | None, batch: Batch) -> list[Shown]:
        key = jax.random.key(seed)
        weights = learner.initialise(key, batch) if params is None else params
        shown = learner.outcome(weights, batch, example_keys(key, np.arange(examples))).shown
        names.extend(shown)
        return list(shown.values())

    # The compiler drops whatever the examples do not depend on, which is most of the model.
    names: list[str] = []
    batch = next(training_batches(rows, examples, seed, start=0))
    stages = jax.device_get(jax.jit(corrupted)(params, batch))
    objective = type(learner.objective).__name__
    return Preview(objective, dict(zip(names, stages, strict=True)), vocabulary)

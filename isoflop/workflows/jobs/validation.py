"""The loss on held-out data that a run logs every EVAL_PERIOD steps."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

from isoflop.data.batching import Rows
from isoflop.data.rows.annotated_windows import rows_as_recorded
from isoflop.data.store import TokenStore
from isoflop.errors import UserError
from isoflop.evaluation import scoring
from isoflop.objectives import PretrainingObjective
from isoflop.objectives.downstream.base import DownstreamObjective
from isoflop.objectives.downstream.text_to_text import TextToText
from isoflop.objectives.learner import Learner, Params
from isoflop.tasks.sources import Source, open_store
from isoflop.training.run import Run

_SPLIT = "validation"


def with_validation(run: Run, sources: Callable[[], Sequence[Source]]) -> Run:
    """The run, with its `validation_loss` if it has an `eval_period`.

    That is the plain mean over the sources with a validation split, of the loss on their first
    `eval_steps` batches.
    """
    training = run.training
    if not training.eval_period:
        return run
    held_out = [
        _learner_and_rows(run, open_store(source, _SPLIT, run.vocabulary))
        for source in sources()
        if _SPLIT in getattr(source, "splits", [_SPLIT])
    ]
    if not held_out:
        raise UserError(f"EVAL_PERIOD needs a {_SPLIT} split, and this data has none.")

    def loss(params: Params) -> float:
        size, losses = training.batch_size, []
        for learner, rows in held_out:
            count = min(len(rows), size * (training.eval_steps or len(rows)))
            figures = scoring.held_out_figures(learner, params, rows, size, count, stops=False)
            losses.append(figures["loss"])
        return statistics.fmean(losses)

    return dataclasses.replace(run, validation_loss=loss)


def _learner_and_rows(run: Run, store: TokenStore) -> tuple[Learner, Rows]:
    learner, objective, cut = run.learner, run.learner.objective, run.provenance["data"]
    if isinstance(objective, TextToText):
        corruption, length = objective.corruption, objective.input_length
        if store.is_corpus:
            assert corruption
            objective, cut = corruption, {"window": corruption.window(length)}
        else:
            objective = dataclasses.replace(objective, corruption=None)
    learner = dataclasses.replace(learner, objective=objective)
    if isinstance(objective, DownstreamObjective):
        rows = objective.rows(store, learner.model, learner.ids)
        return learner, rows.only(~rows.unlearnable)
    assert isinstance(objective, PretrainingObjective)
    return learner, rows_as_recorded(store["tokens"], run.vocabulary, objective.columns, cut)

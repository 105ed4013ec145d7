"""isoflop show"""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from rich.table import Table
from rich.text import Text

from isoflop.cli import terminal
from isoflop.config import gin_config, gin_sources
from isoflop.config.data import resolve_source
from isoflop.config.gin_flags import GinFlags
from isoflop.data.batching import Rows, training_batches
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.objectives import Batch, Shown
from isoflop.objectives.learner import Learner, Params, example_keys
from isoflop.tasks.catalog import open_store
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.workflows import jobs

_BASE = ("runs/show.gin", "models/tiny.gin")
_BUILT_IN = ("objectives/span_corruption.gin", "objectives/mlm.gin", "objectives/rtd.gin")
_STYLES = {"text": "bold green", "targets": "bold green"}


def run(flags: GinFlags, examples: int, checkpoint: str | None) -> None:
    if examples < 1:
        raise UserError("--examples must be at least 1.")
    if checkpoint:
        _show_trained(flags, examples, Checkpoint.find(checkpoint))
        return
    sources = gin_sources.collect(flags, _BASE)
    chosen = any("OBJECTIVE" in s.macros and s.rank != gin_sources.Rank.RUN for s in sources)
    choices = [sources] if chosen else [gin_sources.collect(flags, [*_BASE, o]) for o in _BUILT_IN]
    unneeded = gin_sources.packaged_macros()
    resolutions = [gin_config.resolve(choice, "PRETRAINING", unneeded) for choice in choices]
    if not flags.files:
        gin_config.check_all_used(resolutions)

    corpora, vocabulary = resolutions[0].value.open_corpus()
    for resolved in resolutions:
        job: jobs.Pretraining = resolved.value
        planned = job.plan(corpora, vocabulary)
        _show(planned.learner, None, planned.rows, vocabulary, examples, job.training.seed)
    terminal.say("\nAny generator here is untrained. --checkpoint shows a trained one's samples.")


def _show_trained(flags: GinFlags, examples: int, checkpoint: Checkpoint) -> None:
    with_default = dataclasses.replace(flags, files=("runs/show.gin", *flags.files))
    catalog, source = resolve_source(with_default)
    vocabulary = jobs.vocabulary_of(checkpoint, catalog)
    store = open_store(source, "train", vocabulary, labelled=False)
    rows = jobs.windows_as_trained(checkpoint, store)
    learner = checkpoint.learner()
    _show(learner, jobs.params_of(checkpoint, learner, rows), rows, vocabulary, examples, 0)


def _show(
    learner: Learner,
    params: Params | None,
    rows: Rows,
    vocabulary: Vocabulary,
    examples: int,
    seed: int,
) -> None:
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
    terminal.say(f"\n{type(learner.objective).__name__}", style="bold underline")
    if not stages:
        terminal.say("It shows nothing: its Outcome has no `shown`.")
        return
    for row in range(examples):
        terminal.say()
        terminal.out.print(_example(dict(zip(names, stages, strict=True)), row, vocabulary))


def _example(stages: Mapping[str, Shown], row: int, vocabulary: Vocabulary) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", min_width=8)
    for name, stage in stages.items():
        line, only_marked = Text(), (stage.marked[row] == stage.real[row]).all()
        for token, real, marked in zip(*(part[row].tolist() for part in stage), strict=True):
            if real:
                piece = vocabulary.piece(token)
                # Tokens picked out of a row were not neighbours, so they are set apart.
                piece = f" {piece.strip() or '▁'}" if only_marked else piece
                style = _STYLES.get(name, "bold red") if marked else ""
                line.append(piece if line else piece.lstrip(), style)
        table.add_row(name, line)
    return table

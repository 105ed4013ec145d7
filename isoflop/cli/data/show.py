"""isoflop show"""

import dataclasses
from collections.abc import Mapping

from rich.table import Table
from rich.text import Text

from isoflop.cli import terminal
from isoflop.cli.data import summary
from isoflop.config import gin_config, gin_sources
from isoflop.config.data import resolve_data, summary_keywords
from isoflop.config.gin_flags import GinFlags
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError, printable
from isoflop.objectives import Shown
from isoflop.objectives.mixtures.composite import leaves
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.workflows import preview
from isoflop.workflows.data_summary import summarise_data

_BASE = ("runs/show.gin", "models/tiny.gin")
_BUILT_IN = ("objectives/span_corruption.gin", "objectives/mlm.gin", "objectives/rtd.gin")
_STYLES = {"text": "bold green", "targets": "bold green"}


def run(flags: GinFlags, data: list[str], examples: int, checkpoint: str | None) -> None:
    if examples < 1:
        raise UserError("--examples must be at least 1.")
    if data:
        named = summary_keywords(flags)
        summary.show(summarise_data(data, checkpoint=checkpoint, examples=examples, **named))
        return
    if checkpoint:
        found = Checkpoint.find(checkpoint)
        with_default = dataclasses.replace(flags, files=("runs/show.gin", *flags.files))
        catalog, task, corpus = resolve_data(with_default)
        source = catalog.named_or_corpus(task, corpus)
        _print(preview.of_checkpoint(found, catalog, source, examples), examples)
        return
    sources = gin_sources.collect(flags, _BASE)
    chosen = any("OBJECTIVE" in s.macros and s.rank != gin_sources.Rank.RUN for s in sources)
    choices = [sources] if chosen else [gin_sources.collect(flags, [*_BASE, o]) for o in _BUILT_IN]
    unneeded = gin_sources.packaged_macros()
    resolutions = [gin_config.resolve(choice, "PRETRAINING", unneeded) for choice in choices]
    gin_config.check_all_used(resolutions, only_flags=bool(flags.files))

    jobs = [resolved.value for resolved in resolutions]
    for one in preview.of_jobs(jobs, examples):
        _print(one, examples)
    if any(hasattr(leaf, "generator") for job in jobs for leaf in leaves(job.objective)):
        terminal.say("\nThe generator is untrained. --checkpoint shows a trained one's samples.")


def _print(shown: preview.Preview, examples: int) -> None:
    terminal.say(f"\n{shown.objective}", style="bold underline")
    if not shown.stages:
        terminal.say("It shows nothing: its Outcome has no `shown`.")
        return
    for row in range(examples):
        terminal.say()
        table = _example(shown.stages, row, shown.vocabulary)
        if shown.documents and len(sizes := shown.documents[row]) > 1:
            parts = " + ".join(map(str, sizes))
            table.add_row("attention", f"stays within documents of {parts} tokens")
        terminal.out.print(table)


def _example(stages: Mapping[str, Shown], row: int, vocabulary: Vocabulary) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", min_width=8)
    for name, stage in stages.items():
        line, only_marked = Text(), (stage.marked[row] == stage.real[row]).all()
        for token, real, marked in zip(*(part[row].tolist() for part in stage), strict=True):
            if real:
                piece = printable(vocabulary.piece(token))
                # Tokens picked out of a row were not neighbours, so they are set apart.
                piece = f" {piece.strip() or '▁'}" if only_marked else piece
                style = _STYLES.get(name, "bold red") if marked else ""
                line.append(piece if line else piece.lstrip(), style)
        table.add_row(name, line)
    return table

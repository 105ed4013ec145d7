"""isoflop stats"""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from isoflop import storage
from isoflop.cli import terminal
from isoflop.config.data import resolve_source
from isoflop.config.gin_flags import GinFlags
from isoflop.corpus import selection
from isoflop.corpus.statistics import profile
from isoflop.data.dataset import Dataset
from isoflop.data.workers import Workers
from isoflop.errors import UserError
from isoflop.tasks.catalog import Prepared, Source, open_store

FORMAT_VERSION = 1


def run(
    flags: GinFlags,
    corpus: list[str],
    benchmarks: list[str],
    ngram: int,
    select: str | None,
    tokens: float | None,
    output: str | None,
    as_json: bool,
    workers: Workers,
) -> None:
    if ngram < 1:
        raise UserError("--ngram must be at least 1.")
    if (select, tokens, output).count(None) not in (0, 3):
        raise UserError("--select, --tokens and --output go together. Give all three.")
    catalog, source = resolve_source(flags.binding(CORPUS=corpus or None))
    texts = _as_text(source)
    tasks = {name: _as_text(catalog.task(name)) for name in benchmarks}
    vocabulary = catalog.vocabulary_for([(texts, 1.0)])
    stored = open_store(texts, "train", vocabulary, labelled=False, workers=workers)["tokens"]

    with storage.new_folder(storage.path_of(output)) if output else nullcontext() as folder:
        figures, eases = profile(texts, stored, vocabulary.ids.unk, tasks, ngram, workers)
        if folder and tokens is not None:
            figures["selection"] = selection.select(
                texts, eases, stored.lengths(), tokens, select == "hardest", folder, workers
            )
    if as_json:
        print(json.dumps({"format_version": FORMAT_VERSION, **figures}, indent=2))
        return
    _print("The training split", figures)
    for name, overlap in figures["benchmarks"].items():
        _print(f"{name} (validation) in the corpus", overlap)
        for sample in overlap["samples"]:
            terminal.say(f"Both have: {sample}")
    if output:
        _print(f"The {select} documents, in {output}", figures["selection"])


def _as_text(source: Source) -> Dataset:
    if isinstance(source, Prepared):
        raise UserError(f"{source.folder} holds only tokens. Name the text that they came from.")
    return source


def _print(title: str, figures: Mapping[str, Any]) -> None:
    rows = [
        (name.replace("_", " "), f"{value:,}" if isinstance(value, int) else f"{value:.4g}")
        for name, value in figures.items()
        if isinstance(value, int | float)
    ]
    terminal.print_table(title, ("figure", "value"), rows)

"""isoflop stats"""

import json
from collections.abc import Mapping
from typing import Any

from isoflop.cli import terminal
from isoflop.config.data import data_keywords
from isoflop.config.gin_flags import GinFlags
from isoflop.workflows import corpora

FORMAT_VERSION = 1


def run(flags: GinFlags, corpus: list[str], as_json: bool, **options: Any) -> None:
    named = data_keywords(flags.binding(CORPUS=corpus or None))
    figures = corpora.measure_corpus(**named, **options)
    if as_json:
        print(json.dumps({"format_version": FORMAT_VERSION, **figures}, indent=2))
        return
    _print("The training split", figures)
    for name, overlap in figures["benchmarks"].items():
        _print(f"{name} (validation) in the corpus", overlap)
        for sample in overlap["samples"]:
            terminal.say(f"Both have: {sample}")
    if "selection" in figures:
        _print(f"The {options['select']} documents, in {options['output']}", figures["selection"])


def _print(title: str, figures: Mapping[str, Any]) -> None:
    rows = [
        (name.replace("_", " "), f"{value:,}" if isinstance(value, int) else f"{value:.4g}")
        for name, value in figures.items()
        if isinstance(value, int | float)
    ]
    terminal.print_table(title, ("figure", "value"), rows)

"""isoflop prepare"""

from isoflop.cli import terminal
from isoflop.config.data import data_keywords
from isoflop.config.gin_flags import GinFlags
from isoflop.data.workers import Workers
from isoflop.workflows import corpora


def run(flags: GinFlags, data: list[str], output: str | None, workers: Workers) -> None:
    prepared = corpora.prepare(data, output=output, workers=workers, **data_keywords(flags))
    for split, examples, tokens, folder in prepared:
        terminal.say(f"{split}: {examples:,} examples, {tokens:,} tokens, in {folder}")

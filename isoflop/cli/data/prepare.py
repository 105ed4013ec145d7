"""isoflop prepare"""

from isoflop.cli import terminal
from isoflop.config.data import data_keywords
from isoflop.config.gin_flags import GinFlags
from isoflop.data.workers import Workers
from isoflop.workflows import corpora


def run(flags: GinFlags, data: list[str], output: str | None, workers: Workers) -> None:
    named = data_keywords(flags.binding(CORPUS=data or None))
    for split, examples, tokens, folder in corpora.prepare(output=output, workers=workers, **named):
        terminal.say(f"{split}: {examples:,} examples, {tokens:,} tokens, in {folder}")

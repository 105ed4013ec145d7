"""isoflop clean"""

import logging
from collections.abc import Iterator
from typing import Any

from isoflop import storage
from isoflop.cli import terminal
from isoflop.config import gin_config
from isoflop.config.gin_flags import GinFlags
from isoflop.corpus.cleaning import crawl
from isoflop.corpus.cleaning.job import Cleaning
from isoflop.data.readers import c4_format
from isoflop.data.workers import Workers

logger = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 48


def run(
    flags: GinFlags, inputs: list[str], output: str, bad_words: str | None, workers: Workers
) -> None:
    cleaning = gin_config.resolve_job(
        flags.binding(BAD_WORDS=bad_words), Cleaning, "runs/clean.gin",
        "This config does not clean. `isoflop clean` needs no run file.",
    ).value  # fmt: skip

    folder = storage.path_of(output)
    stats = crawl.clean(inputs, folder, cleaning, workers)
    read = stats["read"]
    terminal.print_table(
        f"Of {read['pages']:,} pages and {read['lines']:,} lines",
        ("", "pages", "lines", "shortened", "for example"),
        _rows(stats),
    )
    terminal.say(f"\nWrote {folder}. {c4_format.STATS_NAME} there has more samples.")
    if not cleaning.rules.bad_words:
        terminal.say("The bad-words stage was skipped, since --bad_words names no list.")
    for message in crawl.damage_in(stats):
        logger.warning("%s", _printable(message))
    if not stats["kept"]["train"]["pages"]:
        logger.warning("No page is left to train on. The table says which rules took them.")


def _rows(stats: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for rule, lost in stats["dropped"].items():
        if lost["samples"]:
            counts = (f"{lost[n]:,}" if lost[n] else "" for n in ("pages", "lines", "shortened"))
            yield rule, *counts, _printable(lost["samples"][0]["text"][:_SAMPLE_CHARACTERS])
    for split, kept in stats["kept"].items():
        yield f"kept: {split}", f"{kept['pages']:,}", f"{kept['lines']:,}", "", ""


def _printable(text: str) -> str:
    """A page may hold escape sequences, or characters that the terminal's encoding lacks."""
    plain = "".join(character if character.isprintable() else " " for character in text)
    return plain.encode(terminal.out.encoding, "replace").decode(terminal.out.encoding)

"""isoflop vocab"""

import re

from isoflop.cli import terminal
from isoflop.config.data import data_keywords
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import UserError
from isoflop.workflows import corpora


def run(
    flags: GinFlags,
    corpus: list[str],
    size: int | None,
    kind: str | None,
    weights: str | None,
    output: str,
) -> None:
    named = _weighted(corpus, weights) if weights else corpus or None
    flags = flags.binding(CORPUS=named, VOCABULARY_SIZE=size, VOCABULARY_KIND=kind)
    file, vocabulary = corpora.train_vocabulary(output=output, **data_keywords(flags))
    terminal.say(f"Wrote {file}: {vocabulary.ids.size:,} ids. Name it with --gin.VOCABULARY.")


def _weighted(corpora: list[str], weights: str) -> dict[str, float]:
    try:
        return dict(zip(dict.fromkeys(corpora), map(float, re.split("[:,]", weights)), strict=True))
    except ValueError:
        raise UserError(
            f"--weights={weights} must give one number for each of the {len(corpora)} corpora, as "
            "in 10:1:1:1. Quote a glob, so that it counts as one."
        ) from None

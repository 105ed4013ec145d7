"""isoflop vocab"""

import dataclasses
import re

from isoflop import storage
from isoflop.cli import terminal
from isoflop.config.data import resolve_data
from isoflop.config.gin_flags import GinFlags
from isoflop.data.vocabulary import FILE_NAME
from isoflop.errors import UserError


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
    catalog, task, names = resolve_data(flags)
    mixture = [] if catalog.vocabulary_kind == "bytes" else catalog.mixture(task, names)
    vocabulary = dataclasses.replace(catalog, vocabulary=None).vocabulary_for(mixture)
    file = storage.path_of(output)
    if file.is_dir():
        file /= FILE_NAME
    if file.exists() and file.read_bytes() != vocabulary.model:
        raise UserError(f"{file} exists, and was left as it is. Choose another --output.")
    storage.write_atomically(file, vocabulary.model)
    terminal.say(f"Wrote {file}: {vocabulary.ids.size:,} ids. Name it with --gin.VOCABULARY.")


def _weighted(corpora: list[str], weights: str) -> dict[str, float]:
    try:
        return dict(zip(dict.fromkeys(corpora), map(float, re.split("[:,]", weights)), strict=True))
    except ValueError:
        raise UserError(
            f"--weights={weights} must give one number for each of the {len(corpora)} corpora, as "
            "in 10:1:1:1. Quote a glob, so that it counts as one."
        ) from None

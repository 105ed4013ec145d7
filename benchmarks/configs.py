"""The job that some gin describes, for benchmarks that run it themselves."""

from collections.abc import Iterable
from typing import Any

from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags


def job_from(*files: str, lines: Iterable[str] = ()) -> Any:
    sources = gin_sources.collect(GinFlags(files, bindings=tuple(lines)))
    return gin_config.resolve(sources, unneeded=["MODEL_DIR"]).value

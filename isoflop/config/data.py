"""Reads the data macros alone, for commands that train nothing."""

import dataclasses
from typing import Any

from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.tasks.catalog import Catalog, CorpusNames


def resolve_data(flags: GinFlags) -> tuple[Catalog, str | None, CorpusNames | None]:
    """The catalog, MIXTURE_OR_TASK_NAME and CORPUS. Any job's gin files may supply them."""
    wanted = "DATA = (@Catalog(), %MIXTURE_OR_TASK_NAME, %CORPUS)"
    flags = dataclasses.replace(flags, bindings=(*flags.bindings, wanted))
    sources = gin_sources.collect(flags, ["runs/data.gin"])
    resolved = gin_config.resolve(sources, "DATA", unneeded=gin_sources.packaged_macros())
    if not flags.files:
        gin_config.check_all_used([resolved])
    catalog, task, corpus = resolved.value
    return catalog, task, (corpus,) if isinstance(corpus, str) else corpus


def import_modules(flags: GinFlags) -> None:
    """Imports the user's Python that these flags name, by `import` or MIXTURE_OR_TASK_MODULE."""
    wanted = "MODULES = %MIXTURE_OR_TASK_MODULE"
    sources = gin_sources.collect(flags, ["runs/data.gin"])
    sources.append(gin_sources.GinSource("isoflop", wanted, gin_sources.Rank.RUN, packaged=True))
    resolved = gin_config.resolve(sources, "MODULES", unneeded=gin_sources.packaged_macros())
    if not flags.files:
        gin_config.check_all_used([resolved])
    Catalog(modules=resolved.value).user_tasks()


def data_keywords(flags: GinFlags) -> dict[str, Any]:
    """The same, as the keywords of the Python API's functions on data."""
    catalog, task, corpus = resolve_data(flags)
    fields = {field.name: getattr(catalog, field.name) for field in dataclasses.fields(catalog)}
    return fields | {"task": task, "corpus": corpus}

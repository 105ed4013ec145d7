"""Reads the data macros alone, for commands that train nothing."""

import dataclasses
from typing import Any

from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_flags import GinFlags
from isoflop.tasks.catalog import Catalog, CorpusNames


def resolve_data(flags: GinFlags) -> tuple[Catalog, str | None, CorpusNames | None]:
    """The catalog, MIXTURE_OR_TASK_NAME and CORPUS. Any job's gin files may supply them."""
    return _resolved(flags)[:3]


def summary_keywords(flags: GinFlags) -> dict[str, Any]:
    """`data_keywords`, with the `feature_lengths` that the flags set."""
    sources = gin_sources.collect(flags, ["runs/data.gin"])
    is_set = any("TASK_FEATURE_LENGTHS" in source.macros for source in sources)
    catalog, task, corpus, lengths = _resolved(flags, "%TASK_FEATURE_LENGTHS" if is_set else "None")
    return _keywords(catalog, task, corpus) | {"feature_lengths": lengths}


def import_modules(flags: GinFlags) -> None:
    """Imports the user's Python that these flags name, by `import` or MIXTURE_OR_TASK_MODULE."""
    wanted = "MODULES = %MIXTURE_OR_TASK_MODULE"
    sources = gin_sources.collect(flags, ["runs/data.gin"])
    sources.append(gin_sources.GinSource("isoflop", wanted, gin_sources.Rank.RUN, packaged=True))
    resolved = gin_config.resolve(sources, "MODULES", unneeded=gin_sources.packaged_macros())
    if not flags.files:
        gin_config.check_all_used([resolved], lenient=True)
    Catalog(modules=resolved.value).user_tasks()


def data_keywords(flags: GinFlags) -> dict[str, Any]:
    """The same, as the keywords of the Python API's functions on data."""
    return _keywords(*resolve_data(flags))


def _resolved(flags: GinFlags, more: str = "None") -> tuple[Catalog, Any, Any, Any]:
    wanted = f"DATA = (@Catalog(), %MIXTURE_OR_TASK_NAME, %CORPUS, {more})"
    flags = dataclasses.replace(flags, bindings=(*flags.bindings, wanted))
    sources = gin_sources.collect(flags, ["runs/data.gin"])
    resolved = gin_config.resolve(sources, "DATA", unneeded=gin_sources.packaged_macros())
    if not flags.files:
        gin_config.check_all_used([resolved], lenient=True)
    catalog, task, corpus, value = resolved.value
    return catalog, task, (corpus,) if isinstance(corpus, str) else corpus, value


def _keywords(catalog: Catalog, task: str | None, corpus: CorpusNames | None) -> dict[str, Any]:
    fields = {field.name: getattr(catalog, field.name) for field in dataclasses.fields(catalog)}
    return fields | {"task": task, "corpus": corpus}

"""Cleans a crawl into a folder, which is marked as unfinished until it is whole."""

import logging
from collections.abc import Sequence
from typing import Any

from etils import epath

from isoflop import settings, storage
from isoflop.corpus.cleaning import counts, job, local_runner
from isoflop.corpus.cleaning.job import Cleaning
from isoflop.data.readers import c4_format
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.workers import Workers
from isoflop.errors import UserError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def clean(
    patterns: Sequence[str], output: epath.Path, cleaning: Cleaning, workers: Workers
) -> dict[str, Any]:
    """Returns the content of stats.json. The same call resumes, or finds the work done."""
    sources = job.find_sources(patterns, cleaning.rules, output)
    identity = {"format_version": FORMAT_VERSION, "key": job.key_of(cleaning, sources)}
    unfinished, stats_file = output / storage.UNFINISHED_NAME, output / c4_format.STATS_NAME
    remote = storage.is_remote(output)
    scratch = storage.cache_dir() / "cleaning" / str(identity["key"]) if remote else unfinished

    with storage.sole_writer(output):
        _mark_unfinished(output, identity)
        if not stats_file.exists():
            if workers.beam is None:
                parts = local_runner.run(cleaning, sources, output, scratch, workers)
            else:
                from isoflop.corpus.cleaning import beam_runner

                parts = beam_runner.run(cleaning, sources, output, workers)
            summary = counts.summarise(parts)
            if summary["read"]["pages"]:
                described = {"settings": settings.describe(cleaning)}
                storage.write_json(stats_file, identity | summary | described)
        for half_written in output.glob(f".c4-*{storage.PARTIAL_SUFFIX}"):
            half_written.unlink()
        scratch.rmtree(missing_ok=True)
        unfinished.rmtree(missing_ok=True)
    if not stats_file.exists():
        raise UserError("\n".join(["The input holds no page to read.", *damage_in(summary)]))
    return storage.read_versioned(stats_file, FORMAT_VERSION)


def damage_in(stats: dict[str, Any]) -> list[str]:
    warnings = ReadWarnings()
    warnings.update(stats["damage"])
    return warnings.messages()


def _mark_unfinished(output: epath.Path, identity: dict[str, Any]) -> None:
    """Marks the folder as this job's, unless it holds another's work."""
    mark = output / storage.UNFINISHED_NAME / "job.json"
    record = next((f for f in (output / c4_format.STATS_NAME, mark) if f.exists()), None)
    if record and storage.read_versioned(record, FORMAT_VERSION).get("key") == identity["key"]:
        logger.info("Resuming %s" if record == mark else "%s is finished already.", output)
    elif record or any(map(c4_format.split_of, output.iterdir())):
        raise UserError(
            f"{output} holds a corpus of other files or other rules, and was left as it is. "
            "Delete it, or choose another --output."
        )
    else:
        # A kill can leave the mark half written, under a hidden name.
        there = storage.files_under(mark.parent) if mark.parent.is_dir() else [mark.parent]
        storage.require_absent(output, [str(file.relative_to(output)) for file in there])
        storage.write_json(mark, identity)

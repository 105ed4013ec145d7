"""Runs an Apache Beam pipeline as `--beam` describes it. Only the `beam` extra can import this."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from isoflop.errors import UserError

Item = TypeVar("Item")


def _options(processes: int, options: Sequence[str]) -> PipelineOptions:
    # Beam's own default, DirectRunner, would download a program.
    local = [
        "runner=FnApiRunner",
        "direct_running_mode=multi_processing",
        f"direct_num_workers={processes}",
    ]
    return PipelineOptions([f"--{option.lstrip('-')}" for option in (*local, *options)])


def run(expand: Callable[[Any], object], processes: int, options: Sequence[str]) -> None:
    """Has `expand` build the pipeline, and waits until it has run."""
    try:
        pipeline = beam.Pipeline(options=_options(processes, options))
    except ValueError as error:
        raise UserError(f"--beam: {error}") from None
    with pipeline:
        expand(pipeline)


def for_each(
    function: Callable[[Item], object],
    items: Sequence[Item],
    processes: int,
    options: Sequence[str],
) -> None:
    run(lambda pipeline: pipeline | beam.Create(items) | beam.Map(function), processes, options)

"""Runs the stages as an Apache Beam pipeline, in which the runner does the regrouping."""

from collections.abc import Sequence
from typing import Any

import apache_beam as beam
import msgpack
from etils import epath

from isoflop import storage
from isoflop.corpus.cleaning import stages
from isoflop.corpus.cleaning.job import Cleaning, InputFile
from isoflop.data import beam_pipeline
from isoflop.data.workers import Workers


def run(
    cleaning: Cleaning, sources: Sequence[InputFile], output: epath.Path, workers: Workers
) -> list[bytes]:
    """Writes the shards, and returns the tallies."""
    rules = cleaning.rules
    report = output / storage.UNFINISHED_NAME / "tallies"  # A pipeline can return nothing.

    def expand(pipeline: Any) -> None:
        pages, read = (
            pipeline
            | "Files" >> beam.Create(sources)
            | "Scatter" >> beam.FlatMap(stages.scatter, cleaning)
            | beam.Partition(lambda pair, _: int(pair[0] == stages.TALLY), 2)
        )
        count = read | beam.Values() | beam.combiners.ToList() | beam.Map(stages.count_shards)
        shards = beam.pvalue.AsSingleton(count)
        sharded = pages | "Shard" >> beam.Map(lambda p, n: (stages.shard_of(p[0], n), p[1]), shards)
        awards = (
            sharded
            | "By URL" >> beam.GroupByKey()
            | "Claim" >> beam.FlatMap(lambda p, n: stages.claim(p[0], p[1], n, rules), shards)
            | "By text" >> beam.GroupByKey()
            | "Award" >> beam.FlatMapTuple(lambda _, claims: stages.award(claims))
        )
        written = (
            (sharded, awards)
            | "By shard" >> beam.CoGroupByKey()
            | "Finish"
            >> beam.FlatMapTuple(lambda n, v: stages.finish(n, v[0], v[1], rules, output))
        )
        _ = (
            (read, written)
            | beam.Flatten()
            | "Tallies" >> beam.Values()
            | "Gather" >> beam.combiners.ToList()
            | "Report"
            >> beam.Map(lambda all_: storage.write_atomically(report, msgpack.packb(all_)))
        )

    beam_pipeline.run(expand, workers)
    return msgpack.unpackb(report.read_bytes())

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
    """Writes the shards, and returns the packed counts of every file and shard."""
    rules = cleaning.rules
    report = output / storage.UNFINISHED_NAME / "counts"  # A pipeline can return nothing.

    def expand(pipeline: Any) -> None:
        pages, read = (
            pipeline
            | "Files" >> beam.Create(sources)
            | "Read" >> beam.FlatMap(stages.read_pages, cleaning)
            | beam.Partition(lambda pair, _: int(pair[0] == stages.COUNTS_KEY), 2)
        )
        count = read | beam.Values() | beam.combiners.ToList() | beam.Map(stages.count_shards)
        shards = beam.pvalue.AsSingleton(count)
        sharded = pages | "Shard" >> beam.Map(lambda p, n: (stages.shard_of(p[0], n), p[1]), shards)
        kept = (
            sharded
            | "By URL" >> beam.GroupByKey()
            | "Hash" >> beam.FlatMap(lambda p, n: stages.hash_units(p[0], p[1], n, rules), shards)
            | "By text" >> beam.GroupByKey()
            | "Compare" >> beam.FlatMapTuple(lambda _, hashes: stages.choose_copies(hashes))
        )
        written = (
            (sharded, kept)
            | "By shard" >> beam.CoGroupByKey()
            | "Write"
            >> beam.FlatMapTuple(lambda n, v: stages.write_shard(n, v[0], v[1], rules, output))
        )
        _ = (
            (read, written)
            | beam.Flatten()
            | "Counts" >> beam.Values()
            | "Gather" >> beam.combiners.ToList()
            | "Report"
            >> beam.Map(lambda all_: storage.write_atomically(report, msgpack.packb(all_)))
        )

    beam_pipeline.run(expand, workers.processes, workers.beam or ())
    return msgpack.unpackb(report.read_bytes())

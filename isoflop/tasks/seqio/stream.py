"""Batches straight from a seqio Task or Mixture, for those that draw new examples each time."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from isoflop import storage
from isoflop.data.batching import HostBatch, Stream
from isoflop.tasks.seqio import registry
from isoflop.tasks.seqio.tensorflow_imports import seqio, tf

logger = logging.getLogger(__name__)

_FOLDER_NAME = "stream"
_COLUMNS = {
    "inputs": ("tokens", "length", "input_segment_ids"),
    "targets": ("targets", "target_length", "target_segment_ids"),
}


@dataclasses.dataclass(frozen=True)
class SeqioStream(Stream):
    name: str
    lengths: dict[str, int]
    packed: bool
    cached: bool = False

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for key, (tokens, length, segment_ids) in _COLUMNS.items():
            shapes |= {tokens: (self.lengths[key],), length: ()}
            shapes |= {segment_ids: shapes[tokens]} if self.packed else {}
        return shapes

    def batches(
        self, batch_size: int, seed: int, start: int, folder: epath.Path, period: int
    ) -> Iterator[HostBatch]:
        """The iterator runs ahead of the trainer, so it saves itself at each checkpoint's step."""
        iterator = iter(self._dataset(batch_size, seed))
        state, places = tf.train.Checkpoint(iterator=iterator), folder / _FOLDER_NAME
        if storage.is_written(saved := places / str(start)):
            state.read(str(storage.local_copy(saved) / "iterator")).assert_consumed()
        elif start:
            logger.info("Reading past the %s batches that were trained on", f"{start:,}")
            for _ in range(start):
                next(iterator)
        saves = True
        for number in itertools.count(start):
            if saves and number > start and number % period == 0:
                saves = _save(state, places, number, period)
            yield {name: np.asarray(column) for name, column in next(iterator).items()}

    def _dataset(self, batch_size: int, seed: int) -> Any:
        source = seqio.get_mixture_or_task(self.name)
        examples = registry.examples(
            self.name, self.lengths, "train", seed, self.cached, shuffle=True, num_epochs=None
        )
        eos = [source.output_features["targets"].vocabulary.eos_id]

        def both(example: dict[str, Any]) -> dict[str, Any]:
            inputs = tf.cast(example.get("inputs", eos), tf.int32)
            inputs = tf.cond(tf.size(inputs) > 0, lambda: inputs, lambda: tf.constant(eos))
            return {"inputs": inputs, "targets": tf.cast(example["targets"], tf.int32)}

        def columns(example: dict[str, Any]) -> dict[str, Any]:
            row = {}
            for key, (tokens, length, segment_ids) in _COLUMNS.items():
                marks = example[f"{key}_segment_ids"] if self.packed else tf.ones_like(example[key])
                row[tokens], row[length] = example[key], tf.reduce_sum(tf.sign(marks))
                row |= {segment_ids: marks} if self.packed else {}
            return row

        examples = examples.map(both)
        if self.packed:
            examples = seqio.utils.trim_and_pack_dataset(examples, self.lengths)
        shapes = {name: list(shape) for name, shape in self.shapes.items()}
        options = tf.data.Options()
        options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        options.deterministic = True
        return examples.map(columns).padded_batch(batch_size, shapes).with_options(options)


def _save(state: Any, places: epath.Path, number: int, period: int) -> bool:
    if storage.is_written(places / str(number)):  # By a run that was killed before this step.
        return True
    try:
        with storage.new_folder(places / str(number)) as partial:
            state.write(str(partial / "iterator"))
    except tf.errors.OpError as error:
        logger.info("The Task's iterator cannot be saved, so resuming will read past it: %s", error)
        return False
    oldest = number - 2 * max(period, 32)  # The trainer is at most this far behind.
    for old in list(places.iterdir()):
        if not old.name.isdigit() or int(old.name) < oldest:
            storage.remove_atomically(old)
    return True

"""Reads a data set that TensorFlow Datasets has prepared. Nothing is downloaded or asked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from isoflop.errors import UserError
from isoflop.tasks.seqio.tensorflow_imports import tf, tfds


def rows(folder: epath.Path, split: str) -> Iterator[dict[str, Any]]:
    """TFDS stores rows in the order of a hash. Those with an `idx` are put back in the files'."""
    try:
        builder = tfds.builder_from_directory(str(folder))
        if split not in builder.info.splits:
            raise UserError(f"{folder} has no split {split!r}.")
        if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:  # tf.data cannot read it.
            stored = builder.as_data_source(split)
        else:
            stored = tfds.as_numpy(builder.as_dataset(split, shuffle_files=False))
        found = map(_plain, stored)
        yield from sorted(found, key=_place) if "idx" in builder.info.features else found
    except (tf.errors.OpError, OSError, RuntimeError) as error:
        raise UserError(f"{folder} is incomplete or damaged: {error}") from error


def _place(row: dict[str, Any]) -> Any:
    place = row["idx"]
    return place.get("answer", place.get("query")) if isinstance(place, dict) else place


def _plain(value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor):
        value = value.to_list()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value

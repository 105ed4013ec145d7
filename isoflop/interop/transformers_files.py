"""A Transformers folder's files: fetched, read and written. No pickle is ever opened."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import ml_dtypes  # noqa: F401  NumPy learns bfloat16 from it.
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from isoflop import storage
from isoflop.errors import UserError
from isoflop.interop.tensor_names import Tensor

CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BESIDE_THE_WEIGHTS = ["*.json", "*.model", "vocab.txt", "merges.txt"]
_SHARD_BYTES = 5 * 10**9


def locate(source: str, revision: str | None = None) -> epath.Path:
    """A local folder, or the download of "owner/name". A mistyped path stays off the network."""
    path = storage.path_of(source)
    if path.exists():
        return path if path.is_dir() else path.parent
    if not _HUB_NAME.fullmatch(source) or path.parent.exists():
        raise UserError(
            f"There is no folder {source}. A model on Hugging Face is named with its owner, as in "
            "google-t5/t5-small."
        )
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            source,
            revision=revision,
            allow_patterns=[*_BESIDE_THE_WEIGHTS, WEIGHTS_NAME, "model-*.safetensors"],
            ignore_patterns=["*/*"],
        )
    except Exception as error:  # The hub's client has many kinds, and no common base.
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"{source} is no folder, and Hugging Face did not give it: {reason}"
        ) from error
    return epath.Path(folder)


def read_json(file: epath.Path) -> dict[str, Any]:
    if not file.exists():
        raise UserError(f"There is no {file}.")
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not JSON, or is cut short: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} does not hold a JSON object.")
    return content


def read_tensors(folder: epath.Path) -> Iterator[Tensor]:
    if (folder / WEIGHTS_NAME).exists():
        names = [WEIGHTS_NAME]
    elif (folder / INDEX_NAME).exists():
        names = sorted(set(read_json(folder / INDEX_NAME).get("weight_map", {}).values()))
    else:
        raise UserError(
            f"{folder} has no {WEIGHTS_NAME} or {INDEX_NAME}. isoflop does not open "
            "pytorch_model.bin, a pickle that can run code: save the model again with "
            "Transformers' save_pretrained."
        )
    for file in (folder / name for name in names):
        if not file.exists():
            raise UserError(f"{folder / INDEX_NAME} lists {file.name}, which is not there.")
        try:
            opened = safetensors.safe_open(str(storage.local_copy(file)), "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"{file} is cut short or damaged ({error}).") from error
        for name in opened.keys():  # noqa: SIM118  It is no dict.
            yield Tensor(name, str(file), functools.partial(opened.get_tensor, name))


def write_tensors(
    folder: epath.Path, tensors: Iterable[tuple[str, np.ndarray]], shard_bytes: int = _SHARD_BYTES
) -> None:
    shards: list[dict[str, np.ndarray]] = [{}]
    for name, array in tensors:
        if shards[-1] and sum(held.nbytes for held in (array, *shards[-1].values())) > shard_bytes:
            shards.append({})
        shards[-1][name] = array
    files = [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    for file, shard in zip(files if len(files) > 1 else [WEIGHTS_NAME], shards, strict=True):
        (folder / file).write_bytes(safetensors.numpy.save(shard, {"format": "pt"}))
    if len(files) > 1:
        places = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        total = sum(array.nbytes for shard in shards for array in shard.values())
        index = {"metadata": {"total_size": total}, "weight_map": places}
        storage.write_json(folder / INDEX_NAME, index)

"""A Transformers folder's files: fetched, read and written. No pickle is ever opened."""

import functools
from collections.abc import Callable, Iterable, Iterator

import huggingface_hub
import ml_dtypes  # noqa: F401  NumPy learns bfloat16 from it.
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from isoflop import storage
from isoflop.data.tokenizers import hub
from isoflop.data.tokenizers.hub import PIECE_FILES
from isoflop.data.tokenizers.tokenizer_files import read_json
from isoflop.errors import UserError
from isoflop.interop.tensor_names import Tensor

CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"

_DOWNLOADED = ["*.json", "*.model", *PIECE_FILES, WEIGHTS_NAME, "model-*.safetensors"]
_SHARD_BYTES = 5 * 10**9


def locate(
    source: str, revision: str | None = None, check: Callable[[epath.Path], object] = bool
) -> epath.Path:
    """Returns a local folder, or the download of a model that is named as on Hugging Face.

    `check` may refuse a download by its config.json, before the weights are fetched.
    """
    if hub.is_name(source):
        check(hub.download(source, [CONFIG_NAME], revision) / CONFIG_NAME)
        return hub.download(source, _DOWNLOADED, revision)
    if not (path := storage.path_of(source)).exists():
        raise UserError(f"There is no folder {source}.{hub.advice(source)}")
    return path if path.is_dir() else path.parent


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
    """Writes model.safetensors or, past `shard_bytes`, numbered shards and their index."""
    arrays = dict(tensors)
    split = huggingface_hub.split_state_dict_into_shards_factory(
        arrays,
        get_storage_size=lambda array: array.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        shard = {name: arrays[name] for name in names}
        (folder / file).write_bytes(safetensors.numpy.save(shard, {"format": "pt"}))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        storage.write_json(folder / INDEX_NAME, index)

"""T5X's checkpoint files. From the oldest layout to the newest, a step is:

- one msgpack file with every array in it, as Flax saves;
- a msgpack index, `checkpoint`, whose large arrays are TensorStore specs of zarr folders;
- Orbax's msgpack index, `state/checkpoint`, whose large arrays are placeholders for such folders;
- Orbax's `state/`, with no msgpack file.
"""

import functools
import pathlib
import re
from collections.abc import Iterable
from typing import Any

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from flax import serialization, traverse_util

from isoflop import storage
from isoflop.errors import UserError
from isoflop.interop.tensor_names import Tensor

_INDEX_NAME = "checkpoint"
_VERSION = 3
_MIN_SIZE_TO_FACTOR = 128  # The default of T5X's Adafactor.


def find_step(path: epath.Path) -> epath.Path | None:
    """The step that `path` is or is the index of, or else the newest step in that folder."""
    folder = path if path.is_dir() else path.parent
    if any(folder.glob("model.ckpt*")) and not any(folder.glob("checkpoint_*")):
        raise UserError(
            f"{folder} holds a Mesh TensorFlow checkpoint, which isoflop does not read. Convert it "
            "with T5X's scripts/convert_tf_checkpoint.py, or import the model from Hugging Face."
        )
    if path != folder and path.name != _INDEX_NAME:
        return path
    if (folder / _INDEX_NAME).exists() or (folder / "state").is_dir():
        return folder.parent if folder.name == "state" else folder
    steps = {
        int(found[1]): entry
        for entry in folder.iterdir()
        if (found := re.fullmatch(r"checkpoint_(\d+)", entry.name))
    }
    return steps[max(steps)] if steps else None


def read_tensors(step: epath.Path) -> dict[str, Tensor]:
    """The model's weights by T5X's names, without the optimiser's state."""
    step = storage.local_copy(step)
    if not step.is_dir():
        return _read_index(step)
    folder = step / "state" if (step / "state").is_dir() else step
    if folder == step or (folder / _INDEX_NAME).exists():
        return _read_index(folder / _INDEX_NAME)
    return _read_orbax(folder)


def write_tensors(step: epath.Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes weights in the released checkpoints' layout, with Adafactor's state at step 0."""
    step.mkdir()
    flat: dict[str, Any] = {"state/step": np.zeros((), np.int32)}
    for name, array in tensors:
        flat[f"target/{name}"] = _write_zarr(step, f"target/{name}", array)
        for slot, shape in _adafactor_shapes(array.shape).items():
            key, zeros = f"state/param_states/{name}/{slot}", np.zeros(shape, np.float32)
            flat[key] = _write_zarr(step, key, zeros) if shape == array.shape else zeros
    index = {"version": _VERSION, "optimizer": traverse_util.unflatten_dict(flat, sep="/")}
    (step / _INDEX_NAME).write_bytes(serialization.msgpack_serialize(index))


def _adafactor_shapes(shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Unused slots hold one zero. For a matrix, T5X goes by size and not by its logical rules."""
    unused: dict[str, tuple[int, ...]] = dict.fromkeys(("m", "v", "v_row", "v_col"), (1,))
    if len(shape) == 2 and min(shape) >= _MIN_SIZE_TO_FACTOR:
        return unused | {"v_row": (min(shape),), "v_col": (max(shape),)}
    return unused | {"v": shape}


def _write_zarr(step: epath.Path, name: str, array: np.ndarray) -> dict[str, Any]:
    """Returns the array's entry for the index."""
    path, shape = f"{name.replace('/', '.')}/", list(array.shape)
    entry = {
        "driver": "zarr",
        "dtype": "float32",
        "kvstore": {"driver": "file", "path": path},
        "metadata": {"chunks": shape, "compressor": {"id": "gzip", "level": 1}, "shape": shape},
    }
    spec = entry | _location(step / path) | {"store_data_equal_to_fill_value": True}
    tensorstore.open(spec, create=True).result().write(array).result()
    return entry


def _read_index(file: epath.Path) -> dict[str, Tensor]:
    try:
        index = serialization.msgpack_restore(file.read_bytes())
        version, target = index.get("version", 0), index.get("optimizer", index)["target"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = f"{type(error).__name__}: {str(error)[:80]}"
        raise UserError(f"{file} is missing, cut short or not T5X's ({reason}).") from error
    if version > _VERSION:
        raise UserError(f"{file} has version {version}, and isoflop knows those up to {_VERSION}.")
    leaves = traverse_util.flatten_dict(target, is_leaf=lambda _, node: "driver" in node, sep="/")
    return {
        name: Tensor(name, str(file), functools.partial(_read_leaf, file.parent, leaf))
        for name, leaf in leaves.items()
    }


def _read_leaf(folder: epath.Path, leaf: np.ndarray | str | dict[str, Any]) -> np.ndarray:
    if isinstance(leaf, np.ndarray):
        return leaf
    # Orbax writes "PLACEHOLDER://name". Before TensorStore 0.1.14, a path was outside its kvstore.
    path = leaf if isinstance(leaf, str) else leaf.get("path") or leaf["kvstore"]["path"]
    name = pathlib.PurePosixPath(path).name  # The index may name any place. Only its own is read.
    location = _location(folder / name)
    if (folder / "manifest.ocdbt").exists():
        base = _location(folder)["kvstore"]
        location = {"kvstore": {"driver": "ocdbt", "base": base, "path": f"{name}/"}}
    # By default, a chunk that is not there reads as zeros.
    spec = {"driver": "zarr", "fill_missing_data_reads": False} | location
    try:
        array = tensorstore.open(spec, read=True).result().read().result()
    except ValueError as error:
        reason = str(error).partition(" [")[0]
        raise UserError(f"{folder / name} is missing or cut short: {reason}") from error
    # Version 2 kept bfloat16's bits as uint16.
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def _read_orbax(state: epath.Path) -> dict[str, Tensor]:
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
            saved = {"target": reader.metadata(state.resolve()).item_metadata.tree["target"]}
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), saved)
            request = ocp.args.PyTreeRestore(saved, restore_args=as_numpy, partial_restore=True)
            target = reader.restore(state.resolve(), request)["target"]
    except Exception as error:  # Orbax raises a bare Exception for an unreadable array.
        reason = str(error).partition(" [")[0]
        raise UserError(f"{state} is cut short or damaged: {reason}") from error
    return {
        name: Tensor(name, str(state), array.view)
        for name, array in traverse_util.flatten_dict(target, sep="/").items()
    }


def _location(folder: epath.Path) -> dict[str, Any]:
    return {"kvstore": {"driver": "file", "path": f"{folder.resolve()}/"}}

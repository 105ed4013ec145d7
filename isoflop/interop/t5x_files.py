"""T5X's two checkpoint formats: a msgpack file with zarr folders, and Orbax's."""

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

from isoflop.errors import UserError
from isoflop.interop.tensor_names import Tensor

_INDEX_NAME = "checkpoint"
_LEGACY_VERSION = 3


def find_step(folder: epath.Path) -> epath.Path | None:
    """The folder itself if it is one step's, or else the newest step in it."""
    if (folder / _INDEX_NAME).exists() or (folder / "state").is_dir():
        return folder
    steps = {
        int(found[1]): entry
        for entry in folder.iterdir()
        if (found := re.fullmatch(r"checkpoint_(\d+)", entry.name))
    }
    return steps[max(steps)] if steps else None


def read_tensors(step: epath.Path) -> dict[str, Tensor]:
    return _read_orbax(step / "state") if (step / "state").is_dir() else _read_legacy(step)


def write_tensors(step: epath.Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """In the msgpack format, which the released checkpoints have. There is no optimiser state."""
    step.mkdir()
    specs = {}
    for name, array in tensors:
        path = f"target.{name.replace('/', '.')}/"
        shape = list(array.shape)
        metadata = {"chunks": shape, "compressor": {"id": "gzip", "level": 1}, "shape": shape}
        specs[name] = {
            "driver": "zarr",
            "dtype": "float32",
            "kvstore": {"driver": "file", "path": path},
            "metadata": metadata,
        }
        spec = specs[name] | _location(step / path) | {"store_data_equal_to_fill_value": True}
        tensorstore.open(spec, create=True).result().write(array).result()
    optimizer = {
        "state": {"param_states": {}, "step": np.zeros((), np.int32)},
        "target": traverse_util.unflatten_dict(specs, sep="/"),
    }
    index = {"version": _LEGACY_VERSION, "optimizer": optimizer}
    (step / _INDEX_NAME).write_bytes(serialization.msgpack_serialize(index))


def _read_legacy(step: epath.Path) -> dict[str, Tensor]:
    file = step / _INDEX_NAME
    try:
        index = serialization.msgpack_restore(file.read_bytes())
        version, target = index["version"], index["optimizer"]["target"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is missing, cut short or not T5X's ({error!r}).") from error
    if version != _LEGACY_VERSION:
        raise UserError(f"{file} has version {version}. Save it again with a current T5X.")
    leaves = traverse_util.flatten_dict(target, is_leaf=lambda _, node: "driver" in node, sep="/")
    return {
        name: Tensor(name, str(step), functools.partial(_read_leaf, step, leaf))
        for name, leaf in leaves.items()
    }


def _read_leaf(step: epath.Path, leaf: Any) -> np.ndarray:
    if isinstance(leaf, np.ndarray):
        return leaf
    # The index may name any place. Only the folder beside it is read.
    folder = step / pathlib.PurePosixPath(leaf["kvstore"]["path"]).name
    # By default, a chunk that is not there reads as zeros.
    spec = {"driver": "zarr", "fill_missing_data_reads": False} | _location(folder)
    try:
        array = tensorstore.open(spec, read=True).result().read().result()
    except ValueError as error:
        reason = str(error).partition(" [")[0]
        raise UserError(f"{folder} is missing or cut short: {reason}") from error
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
    if "://" in str(folder):
        return {"kvstore": f"{folder}/"}
    return {"kvstore": {"driver": "file", "path": f"{folder.resolve()}/"}}

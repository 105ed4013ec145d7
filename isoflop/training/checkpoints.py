"""Orbax checkpoints that carry their architecture and their vocabulary."""

import base64
import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from isoflop import settings, storage
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.models import TransformerConfig
from isoflop.objectives.downstream import LABEL_HEAD
from isoflop.objectives.learner import BACKBONE, Learner, Params
from isoflop.training import sharding
from isoflop.training.step import State

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER_NAME = "checkpoints"

# Orbax numbers its operations with a counter that the whole process shares.
_ORBAX = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One step's folder, with the items `params`, `about` and, unless imported, `optimizer`."""

    folder: epath.Path

    @classmethod
    def newest(cls, run_folder: epath.Path) -> "Checkpoint | None":
        # Orbax gives a folder its bare number only once it is whole.
        parent = run_folder / FOLDER_NAME
        steps = (
            [int(f.name) for f in parent.iterdir() if f.name.isdigit()] if parent.is_dir() else []
        )
        return cls(parent / str(max(steps))) if steps else None

    @classmethod
    def find(cls, path: storage.PathLike) -> "Checkpoint":
        """Takes one step's folder, or a run folder and so its newest checkpoint."""
        folder = storage.path_of(path)
        if (folder / "about").is_dir():
            return cls(folder)
        if found := cls.newest(folder):
            if found.step < (total := found.about.get("total_steps", 0)):
                logger.warning(
                    "%s is unfinished: it is at step %d of %d.", folder, found.step, total
                )
            return found
        raise UserError(
            f"There is no checkpoint in {folder}. Name a MODEL_DIR, or one step's folder in its "
            f"{FOLDER_NAME}. A released model needs `isoflop import` first."
        )

    @functools.cached_property
    def about(self) -> dict[str, Any]:
        return storage.read_versioned(self.folder / "about" / "metadata", FORMAT_VERSION)

    @property
    def step(self) -> int:
        return self.about["step"]

    @property
    def identity(self) -> dict[str, Any]:
        return {"run": self.about["run"], "step": self.step}

    @property
    def model(self) -> TransformerConfig:
        return settings.rebuild(self.about["model"])

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(base64.b64decode(self.about["vocabulary"]))

    def learner(self) -> Learner:
        return Learner(self.model, self.vocabulary.ids, settings.rebuild(self.about["objective"]))

    def restore_state(self, shapes: State) -> State:
        return State(
            self._restore("params", shapes.params), self._restore("optimizer", shapes.optimizer)
        )

    @functools.cached_property
    def shapes(self) -> Params:
        with self._reading("params") as (reader, folder):
            return reader.metadata(folder).item_metadata.tree

    def all_params(self) -> Params:
        """Every weight, in the host's memory."""
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), self.shapes)
        with self._reading("params") as (reader, folder):
            return reader.restore(folder, ocp.args.PyTreeRestore(restore_args=as_numpy))

    def inheritance(self, learner: Learner, shapes: Params) -> Params:
        """The part of `shapes` that a run starting here takes over.

        That is the backbone and each head that was saved, but a classifier only for its own task.
        """
        before, now = self.about["objective"], settings.describe(learner.objective)
        same_task = all(before.get(key) == now.get(key) for key in ("type", "labels"))
        taken = {
            name: part
            for name, part in shapes.items()
            if name in self.shapes and (same_task or name != LABEL_HEAD)
        }
        saved = self.shapes[BACKBONE]["embeddings"]
        embeddings = {
            name: part
            for name, part in taken[BACKBONE]["embeddings"].items()
            if name in saved or not name.startswith("output")
        }
        return taken | {BACKBONE: taken[BACKBONE] | {"embeddings": embeddings}}

    def restore_params(self, shapes: Params) -> Params:
        """Reads the weights that `shapes` has, which may be fewer than were saved."""
        found = traverse_util.flatten_dict(self.shapes, sep="/")
        for name, wanted in traverse_util.flatten_dict(shapes, sep="/").items():
            if name not in found or found[name].shape != wanted.shape:
                raise UserError(f"{self.folder} has no {name} of shape {wanted.shape}.")
        return self._restore("params", shapes)

    def _restore(self, item: str, shapes: Any) -> Any:
        placed = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=sharding.replicated()
            ),
            shapes,
        )
        request = ocp.args.PyTreeRestore(
            placed,
            restore_args=ocp.checkpoint_utils.construct_restore_args(placed),
            partial_restore=item == "params",
        )
        with self._reading(item) as (reader, folder):
            return reader.restore(folder, request)

    @contextlib.contextmanager
    def _reading(self, item: str) -> Iterator[tuple[Any, epath.Path]]:
        try:
            with _ORBAX, ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
                yield reader, (self.folder / item).resolve()  # It takes only absolute paths.
        except Exception as error:  # Orbax raises a bare Exception for an unreadable array.
            raise UserError(f"The checkpoint {self.folder} cannot be read: {error}") from error


def save(
    run_folder: epath.Path,
    step: int,
    trees: Mapping[str, Any],
    learner: Learner,
    vocabulary: Vocabulary,
    progress: Mapping[str, Any],
    keep: int,
) -> None:
    """Saves atomically, then deletes all but the newest `keep`. `progress` goes into `about`."""
    about = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "model": settings.describe(learner.model),
        "objective": settings.describe(learner.objective),
        **progress,
        "vocabulary": base64.b64encode(vocabulary.model).decode(),
    }
    items = ocp.args.Composite(
        **{name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()},
        about=ocp.args.JsonSave(about),
    )
    options = ocp.CheckpointManagerOptions(
        max_to_keep=keep, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    folder = (run_folder / FOLDER_NAME).resolve()
    with _ORBAX, ocp.CheckpointManager(folder, options=options) as manager:
        manager.save(step, args=items, force=True)

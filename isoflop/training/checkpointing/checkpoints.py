"""Orbax checkpoints that carry their architecture and their vocabulary."""

import base64
import contextlib
import dataclasses
import functools
import json
import logging
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from isoflop import settings, storage
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import DamagedError, FailedError, UserError, is_the_machines
from isoflop.models import TransformerConfig
from isoflop.objectives.downstream.label_heads import LABEL_HEAD
from isoflop.objectives.learner import BACKBONE, Learner, Params, filter_params
from isoflop.training.checkpointing import bucket_checkpoints, checksums
from isoflop.training.distributed import hosts
from isoflop.training.distributed.sharding import Placement
from isoflop.training.step import State

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER_NAME = "checkpoints"
BEST_NAME = "best.json"

# Orbax numbers its operations with a counter that the whole process shares.
ORBAX = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One step's folder, with the items `params`, `about` and, unless imported, `optimizer`."""

    folder: epath.Path

    @classmethod
    def all_in(cls, run_folder: epath.Path) -> list["Checkpoint"]:
        """Those that are whole, from the oldest."""
        parent = run_folder / FOLDER_NAME
        names = [folder.name for folder in parent.iterdir()] if parent.is_dir() else []
        numbered = (parent / name for name in sorted(filter(str.isdigit, names), key=int))
        return [cls(folder) for folder in numbered if is_whole(folder)]

    @classmethod
    def newest(cls, run_folder: epath.Path) -> "Checkpoint | None":
        return next(reversed(cls.all_in(run_folder)), None)

    @staticmethod
    def best_in(run_folder: epath.Path) -> dict[str, dict[str, Any]]:
        """For each task, the step that was chosen for it, if the run chose any."""
        file = run_folder / BEST_NAME
        return storage.read_versioned(file, FORMAT_VERSION)["tasks"] if file.exists() else {}

    @classmethod
    def find(cls, path: storage.PathLike, task: str | None = None) -> "Checkpoint":
        """Takes one step's folder, or a run folder and so its newest checkpoint.

        Of a run that chose its best, it is the best for `task`, or for the run's only task.
        """
        folder = storage.path_of(path)
        if (folder / "about").is_dir() and is_whole(folder):
            return cls(folder)
        best = cls.best_in(folder)
        if choice := best.get(task or "") or (len(best) == 1 and next(iter(best.values()))):
            return cls(folder / FOLDER_NAME / str(choice["step"]))
        if found := cls.newest(folder):
            if found.step < (total := found.about.get("total_steps", 0)):
                logger.warning(
                    "%s is unfinished: it is at step %d of %d.", folder, found.step, total,
                    extra={"once": True},
                )  # fmt: skip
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

    def restore_state(self, shapes: State, placement: Placement) -> State:
        """On any mesh and any number of hosts, whatever it was saved from."""
        with self._reading():
            if "seal" in self.about and self.about != sealed(self.about):
                raise ValueError("its `about` is not as it was saved")
        trees = shapes._asdict().items()
        return State(*(self._restore(item, tree, placement) for item, tree in trees))

    @functools.cached_property
    def shapes(self) -> Params:
        with self._reading() as reader:
            return reader.metadata(self._item("params")).tree

    def all_params(self) -> Params:
        """Every weight, in the host's memory."""
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), self.shapes)
        return self._read("params", ocp.args.PyTreeRestore(restore_args=as_numpy))

    def inheritance(self, learner: Learner, shapes: Params) -> Params:
        """The part of `shapes` that a run starting here takes over.

        That is the backbone and each head that was saved, but a classifier only for its own task.
        """
        before, now = self.about["objective"], settings.describe(learner.objective)
        same_task = all(before.get(k) == now.get(k) for k in ("type", "labels", "method", "joint"))
        saved, grafting = traverse_util.flatten_dict(self.shapes), not self.model.has_decoder

        def taken(path: tuple[str, ...]) -> bool:
            if path[0] != BACKBONE:
                return path[0] in self.shapes and (same_task or path[0] != LABEL_HEAD)
            added = path[2].startswith("output") or "adapter" in path
            return path in saved or not (added or (grafting and path[1] == "decoder"))

        return filter_params(shapes, taken)

    def restore_params(self, shapes: Params, placement: Placement | None = None) -> Params:
        """Reads the weights that `shapes` has, which may be fewer than were saved."""
        found = traverse_util.flatten_dict(self.shapes, sep="/")
        for name, wanted in traverse_util.flatten_dict(shapes, sep="/").items():
            if name not in found or found[name].shape != wanted.shape:
                raise UserError(f"{self.folder} has no {name} of shape {wanted.shape}.")
        return self._restore("params", shapes, placement or Placement.of_params(shapes))

    def _restore(self, item: str, shapes: Any, placement: Placement) -> Any:
        placed = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            shapes,
            placement.shardings(shapes),
        )
        request = ocp.args.PyTreeRestore(
            placed,
            restore_args=ocp.checkpoint_utils.construct_restore_args(placed),
            partial_restore=item == "params",
        )
        return self._read(item, request)

    def _read(self, item: str, request: Any) -> Any:
        with self._reading() as reader:
            tree = reader.restore(self._item(item), args=request)
        saved = self.about.get("checksums", {})
        for name, found in checksums.of({item: tree})[0].items():
            if saved.get(name, found) != found:
                raise self._damaged(f"{name} is not as it was saved")
        return tree

    def _item(self, name: str) -> epath.Path:
        return (self.folder / name).resolve()  # Orbax takes only absolute paths.

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Any]:
        """Each host reads its own shards, and all raise if one cannot."""
        fault = None
        bucket_checkpoints.teach_orbax_s3()
        try:
            with ORBAX, contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
                yield reader
        except Exception as error:  # Orbax raises a bare Exception for an unreadable array.
            if isinstance(error, UserError) and not isinstance(error, DamagedError):
                raise
            fault = error
        mine = [fault is not None, fault is not None and is_the_machines(fault)]
        failed, may_be_sound = np.asarray(hosts.total(mine))
        said = "another host failed to" if fault is None else str(fault) or repr(fault)
        reason = said.partition("\n")[0][:300].rstrip(".")
        if may_be_sound:
            raise FailedError(f"{self.folder} is left as it is, but was not read: {reason}.")
        if failed:
            raise self._damaged(reason) from fault

    def _damaged(self, reason: str) -> DamagedError:
        return DamagedError(f"The checkpoint {self.folder} cannot be read: {reason}.")


def is_whole(step_folder: epath.Path) -> bool:
    """On a disk, Orbax gives a folder its name only once it is whole. In a bucket it marks it."""
    return not storage.is_remote(step_folder) or (step_folder / storage.COMMIT_NAME).exists()


def sealed(about: Mapping[str, Any]) -> dict[str, Any]:
    """With a checksum of its own."""
    content = {name: value for name, value in about.items() if name != "seal"}
    return content | {"seal": zlib.crc32(json.dumps(content, sort_keys=True).encode())}

"""Writes a run's checkpoints while it trains on, keeps the right ones, and resumes from them."""

import base64
import concurrent.futures
import contextlib
import copy
import dataclasses
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from isoflop import settings, storage
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import DamagedError, DivergedError, FailedError, UserError
from isoflop.objectives.learner import Learner
from isoflop.training.checkpointing import bucket_checkpoints, checkpoints, checksums
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import hosts
from isoflop.training.distributed.sharding import Placement
from isoflop.training.step import State

logger = logging.getLogger(__name__)

_DAMAGED_SUFFIX = ".damaged"
_UNFINISHED = (".orbax-checkpoint-tmp", storage.PARTIAL_SUFFIX)


@dataclasses.dataclass(frozen=True)
class Retention:
    """Keeps the `newest` of the regular checkpoints, and those at multiples of `lasting_period`.

    One that a stop caused displaces none of those, so an interrupted run ends as an unbroken one.
    """

    last_step: int
    period: int = 1
    newest: int = 1
    lasting_period: int | None = None

    def is_due(self, step: int) -> bool:
        return step % self.period == 0 or self.lasts(step)

    def kept(self, steps: Sequence[int]) -> set[int]:
        regular = [step for step in steps if step % self.period == 0 or step == self.last_step]
        recent = [] if self.last_step in steps else steps[-self.newest :]
        return {*regular[-self.newest :], *filter(self.lasts, steps), *recent}

    def lasts(self, step: int) -> bool:
        return self.lasting_period is not None and step % self.lasting_period == 0


class Saver:
    """A checkpoint appears whole or not at all. Leaving the `with` block waits for the last."""

    def __init__(
        self, run_folder: epath.Path, learner: Learner, vocabulary: Vocabulary, retention: Retention
    ) -> None:
        self._run_folder, self._retention = run_folder, retention
        self._about: dict[str, Any] = {
            "format_version": checkpoints.FORMAT_VERSION,
            "model": settings.describe(learner.model),
            "objective": settings.describe(learner.objective),
            "vocabulary": base64.b64encode(vocabulary.model).decode(),
        }
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._writing: concurrent.futures.Future[None] | None = None

    def __enter__(self) -> "Saver":
        hosts.on_first(self._tidy)
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.wait()

    def save(self, step: int, trees: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """Returns once the arrays have left the devices. `progress` goes into `about`."""
        self.wait()
        sums, finite = checksums.of(dict(trees))
        if not finite:
            raise DivergedError(f"The weights are not finite after step {step}.")
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(trees)) + len(self._about["vocabulary"])
        hosts.on_first(lambda: self._require_place(size))
        own = {"step": step, "lasting": self._retention.lasts(step), "checksums": sums}
        # A copy, since training goes on changing `progress` while this is written.
        about = checkpoints.sealed({**own, **copy.deepcopy(dict(progress)), **self._about})
        items = ocp.args.Composite(
            **{name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()},
            about=ocp.args.JsonSave(about),
        )
        copied = threading.Event()
        self._writing = self._thread.submit(self._write, step, items, copied)
        self._writing.add_done_callback(lambda _: copied.set())
        copied.wait()

    def check(self) -> None:
        """Raises if a save has failed, and does not wait for one."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _require_place(self, size: int) -> None:
        storage.require_sole_writer()
        storage.require_room(self._run_folder, size)

    def _write(self, step: int, items: Any, copied: threading.Event) -> None:
        folder = (self._run_folder / checkpoints.FOLDER_NAME / str(step)).resolve()
        options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
        atomicity = bucket_checkpoints.atomicity(folder)
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(atomicity_options=atomicity)
        )
        bucket_checkpoints.teach_orbax_s3()
        try:
            with (
                checkpoints.ORBAX,
                ocp.AsyncCheckpointer(
                    handler, async_options=options, atomicity_options=atomicity
                ) as writer,
            ):
                writer.save(folder, args=items, force=True)
                copied.set()
        finally:
            if hosts.is_first():
                # After a failure Orbax's threads may still be writing. The next start tidies too.
                with contextlib.suppress(OSError, FailedError):
                    self._tidy()

    def _tidy(self) -> None:
        """Deletes what a kill or a failure left half written, and then what is not kept."""
        storage.require_sole_writer()
        parent = self._run_folder / checkpoints.FOLDER_NAME
        for folder in list(parent.iterdir()) if parent.is_dir() else ():
            unmarked = folder.name.isdigit() and not checkpoints.is_whole(folder)
            if unmarked or any(mark in folder.name for mark in _UNFINISHED):
                folder.rmtree(missing_ok=True)
        saved = {int(one.folder.name): one for one in Checkpoint.all_in(self._run_folder)}
        for step in saved.keys() - self._retention.kept(list(saved)):
            if not _was_saved_to_last(saved[step]):
                storage.remove_atomically(saved[step].folder)


def _was_saved_to_last(checkpoint: Checkpoint) -> bool:
    """The command that resumes a run may leave KEEP_PERIOD out."""
    try:
        return checkpoint.about.get("lasting", False)
    except DamagedError:
        return False


def resume(
    run_folder: epath.Path, shapes: Callable[[], State], placement: Placement
) -> tuple[Checkpoint, State] | None:
    """The newest checkpoint that is sound. Only if there is one are damaged ones set aside."""
    names = hosts.on_first(lambda: [one.folder.name for one in Checkpoint.all_in(run_folder)])
    damaged: dict[epath.Path, DamagedError] = {}
    for name in reversed(names):
        checkpoint = Checkpoint(run_folder / checkpoints.FOLDER_NAME / name)
        try:
            state = checkpoint.restore_state(shapes(), placement)
        except DamagedError as error:
            damaged[checkpoint.folder] = error
            continue
        for folder, fault in damaged.items():
            aside = folder.with_name(folder.name + _DAMAGED_SUFFIX)
            logger.warning("%s It is now %s. Going back to step %s.", fault, aside.name, name)
        hosts.on_first(lambda: _set_aside(list(damaged)))
        return checkpoint, state
    if damaged:
        raise UserError(
            f"{next(iter(damaged.values()))} No earlier one is sound. To start afresh, delete "
            f"{run_folder / checkpoints.FOLDER_NAME}."
        )
    return None


def _set_aside(folders: Sequence[epath.Path]) -> None:
    for folder in folders:
        storage.move_folder(folder, folder.with_name(folder.name + _DAMAGED_SUFFIX))

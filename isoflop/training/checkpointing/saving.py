"""Writes a run's checkpoints to MODEL_DIR/checkpoints/STEP, in the background."""

import base64
import concurrent.futures
import contextlib
import copy
import threading
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from isoflop import settings, storage
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import AccessError, DivergedError, FailedError
from isoflop.objectives.learner import Learner
from isoflop.training.checkpointing import bucket_checkpoints, checkpoints, checksums
from isoflop.training.checkpointing.retention import Retention
from isoflop.training.distributed import hosts


class Saver:
    """Saves checkpoints atomically, one at a time. Leaving the `with` block waits for the last.

    Orbax's AsyncCheckpointer does the writing. It has no callback for after a commit, so a thread
    waits for each save and then deletes old checkpoints.
    """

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
        hosts.on_first(lambda: self._retention.prune(self._run_folder))
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.wait()

    def save(self, step: int, trees: Mapping[str, Any], progress: Mapping[str, Any]) -> None:
        """Starts a save, and returns once the arrays have left the devices.

        Args:
            step: names the checkpoint's folder.
            trees: trees of arrays by item, such as "params" and "optimizer".
            progress: JSON values to add to the checkpoint's `about`.

        Raises:
            DivergedError: if any number is not finite. Nothing is written.
        """
        self.wait()
        sums, finite = checksums.of(dict(trees))
        if not finite:
            raise DivergedError(f"The weights are not finite after step {step}.")
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(trees)) + len(self._about["vocabulary"])
        hosts.on_first(lambda: self._require_lock_and_room(size))
        own = {"step": step, "lasting": self._retention.is_permanent(step), "checksums": sums}
        # A copy, since training goes on changing `progress` while this is written.
        about = checksums.with_own_checksum({**own, **copy.deepcopy(dict(progress)), **self._about})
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
        """Waits for the save in progress, and raises if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _require_lock_and_room(self, size: int) -> None:
        storage.require_sole_writer()
        storage.require_room(self._run_folder, size)

    def _write(self, step: int, items: Any, copied: threading.Event) -> None:
        folder = (self._run_folder / checkpoints.FOLDER_NAME / str(step)).resolve()
        options = ocp.options.AsyncOptions(create_directories_asynchronously=False)
        atomicity = bucket_checkpoints.atomicity(folder)
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(atomicity_options=atomicity)
        )
        bucket_checkpoints.enable_s3()
        try:
            with (
                folder.request() if storage.is_remote(folder) else contextlib.nullcontext(),
                checkpoints.ORBAX_LOCK,
                ocp.AsyncCheckpointer(
                    handler, async_options=options, atomicity_options=atomicity
                ) as writer,
            ):
                writer.save(folder, args=items, force=True)
                copied.set()
        finally:
            if hosts.is_first():
                # After a failure Orbax's threads may still be writing. The next start prunes too.
                with contextlib.suppress(OSError, AccessError, FailedError):
                    self._retention.prune(self._run_folder)

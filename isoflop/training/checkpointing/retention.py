"""When a run saves a checkpoint, and which ones it keeps.

Orbax 0.12's CheckpointManager cannot do this. Its policies end an interrupted run with other
checkpoints than an unbroken one, and it deletes in place: after a kill it lists a half-deleted
checkpoint as complete.
"""

import dataclasses
from collections.abc import Sequence

from etils import epath

from isoflop import storage
from isoflop.errors import DamagedError
from isoflop.training.checkpointing import checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint

_TEMPORARY_SUFFIXES = (".orbax-checkpoint-tmp", storage.PARTIAL_SUFFIX)


@dataclasses.dataclass(frozen=True)
class Retention:
    """A run's rule for its checkpoints.

    A save on SIGTERM displaces no regular one, so an interrupted run ends as an unbroken one does.

    Attributes:
        last_step: the run's length.
        period: regular checkpoints are at its multiples, and at `last_step`.
        max_to_keep: how many of the newest regular checkpoints are kept.
        keep_period: checkpoints at its multiples are saved too, and never deleted.
    """

    last_step: int
    period: int = 1
    max_to_keep: int = 1
    keep_period: int | None = None

    def is_due(self, step: int) -> bool:
        return step % self.period == 0 or self.is_permanent(step)

    def is_permanent(self, step: int) -> bool:
        return self.keep_period is not None and step % self.keep_period == 0

    def kept(self, steps: Sequence[int]) -> set[int]:
        """Which of the saved `steps`, given in rising order, are kept."""
        regular = [step for step in steps if step % self.period == 0 or step == self.last_step]
        recent = [] if self.last_step in steps else steps[-self.max_to_keep :]
        return {*regular[-self.max_to_keep :], *filter(self.is_permanent, steps), *recent}

    def prune(self, run_folder: epath.Path) -> None:
        """Deletes what a kill or a failure left half written, and then what is not kept."""
        storage.require_sole_writer()
        parent = run_folder / checkpoints.FOLDER_NAME
        for folder in list(parent.iterdir()) if parent.is_dir() else ():
            uncommitted = folder.name.isdigit() and not checkpoints.is_complete(folder)
            if uncommitted or any(suffix in folder.name for suffix in _TEMPORARY_SUFFIXES):
                folder.rmtree(missing_ok=True)
        saved = {int(one.folder.name): one for one in Checkpoint.all_in(run_folder)}
        for step in saved.keys() - self.kept(list(saved)):
            if not _was_saved_as_permanent(saved[step]):
                storage.remove_atomically(saved[step].folder)


def _was_saved_as_permanent(checkpoint: Checkpoint) -> bool:
    """The command that resumes a run may leave KEEP_PERIOD out."""
    try:
        return checkpoint.about.get("lasting", False)
    except DamagedError:
        return False

"""Restores the checkpoint that a run continues from, falling back past damaged ones."""

import logging
from collections.abc import Callable, Sequence

from etils import epath

from isoflop import storage
from isoflop.errors import DamagedError, UserError
from isoflop.training.checkpointing import checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import hosts
from isoflop.training.distributed.sharding import Placement
from isoflop.training.step import State

logger = logging.getLogger(__name__)

_DAMAGED_SUFFIX = ".damaged"


def resume(
    run_folder: epath.Path, shapes: Callable[[], State], placement: Placement
) -> tuple[Checkpoint, State] | None:
    """Returns the newest undamaged checkpoint and its state, or None if the run has saved none.

    Newer ones that are damaged are renamed to STEP.damaged.

    Raises:
        UserError: if all are damaged. Then none is renamed.
    """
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
            renamed = folder.with_name(folder.name + _DAMAGED_SUFFIX)
            logger.warning("%s It is now %s. Going back to step %s.", fault, renamed.name, name)
        hosts.on_first(lambda: _rename_as_damaged(list(damaged)))
        return checkpoint, state
    if damaged:
        raise UserError(
            f"{next(iter(damaged.values()))} No earlier one is sound. To start afresh, delete "
            f"{run_folder / checkpoints.FOLDER_NAME}."
        )
    return None


def _rename_as_damaged(folders: Sequence[epath.Path]) -> None:
    for folder in folders:
        storage.move_folder(folder, folder.with_name(folder.name + _DAMAGED_SUFFIX))

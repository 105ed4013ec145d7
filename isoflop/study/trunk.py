"""Budgets that share work: one trunk at a constant rate, and a decay branched off for each.

A branch ends exactly as a run of its own would, and has that run's key. The trunk only saves time.
"""

import dataclasses

import numpy as np
from etils import epath

from isoflop import storage
from isoflop.data.batching import Stream
from isoflop.training import logs, run_folder
from isoflop.training.checkpointing import checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import hosts
from isoflop.training.duration import Duration
from isoflop.training.run import Run


def trunk_of(run: Run) -> Run | None:
    """Returns the steps before the run's decay as a run of their own, if others can share them."""
    shared = run.training.schedule.trunk(run.steps)
    if not shared or isinstance(run.rows, Stream):  # A checkpoint lacks a stream's position.
        return None
    schedule, steps = shared
    training = dataclasses.replace(run.training, schedule=schedule, duration=Duration(steps))
    trunk = dataclasses.replace(run, training=training)
    return trunk if begins_like(run, trunk) else None


def begins_like(longer: Run, shorter: Run) -> bool:
    """Whether they train the same objectives in the same steps. Those with stages do not."""
    taken, costs = longer.learner.objective.steps_taken, longer.cost.component_flops
    return all(
        taken(step, longer.steps, costs) == taken(step, shorter.steps, costs)
        for step in np.linspace(0, shorter.steps, 64, dtype=int).tolist()
    )


def branch_from(checkpoint: Checkpoint, run: Run, folder: epath.Path) -> None:
    """Copies a trunk's checkpoint and log into `folder`, unless `run` is further there already."""

    def copy() -> None:
        if (newest := Checkpoint.newest(folder)) and newest.step >= checkpoint.step:
            return
        log = checkpoint.folder.parent.parent / logs.METRICS_NAME
        storage.write_atomically(folder / logs.METRICS_NAME, log.read_bytes())
        target = folder / checkpoints.FOLDER_NAME / checkpoint.folder.name
        storage.copy_once(checkpoint.folder, target, link=True)

    with run_folder.claim(folder, run):
        hosts.on_first(copy)

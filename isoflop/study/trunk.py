"""Budgets that share work: one trunk at a constant rate, and a decay branched off for each.

A branch ends exactly as a run of its own would, and has that run's key. The trunk only saves time.
"""

from collections.abc import Iterable

from etils import epath

from isoflop import storage
from isoflop.study.cells import Cell, begins_like
from isoflop.training import logs, run_folder
from isoflop.training.checkpointing import checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import hosts
from isoflop.training.run import Run


def chains(cells: Iterable[Cell]) -> list[list[Cell]]:
    """The cells along each trunk, from the shortest up. One without a trunk stands alone."""
    found: list[list[Cell]] = []
    latest: dict[tuple[str, int], list[Cell]] = {}
    for cell in sorted(cells, key=lambda cell: cell.flops):
        chain = latest.get((cell.family, cell.seed), [])
        if not (chain and cell.stem and chain[-1].stem and begins_like(cell.stem, chain[-1].stem)):
            found.append(chain := [])
            latest[cell.family, cell.seed] = chain
        chain.append(cell)
    return found


def new_flops(chain: list[Cell]) -> list[tuple[int, float]]:
    """For each cell, what it adds to the trunk and what its own branch takes."""
    forks = [cell.stem.total_flops if cell.stem else 0 for cell in chain]
    return [
        (fork - before, cell.flops - fork if cell.run else 0)
        for cell, before, fork in zip(chain, [0, *forks], forks, strict=False)
    ]


def graft(fork: Checkpoint, run: Run, folder: epath.Path) -> None:
    """Has `run` resume from `fork`, with the log up to there, unless it is further already."""

    def copy() -> None:
        if (newest := Checkpoint.newest(folder)) and newest.step >= fork.step:
            return
        log = fork.folder.parent.parent / logs.METRICS_NAME
        storage.write_atomically(folder / logs.METRICS_NAME, log.read_bytes())
        target = folder / checkpoints.FOLDER_NAME / fork.folder.name
        storage.copy_once(fork.folder, target, link=True)

    with run_folder.claim(folder, run):
        hosts.on_first(copy)

"""A study's folder: where each job lives, which jobs are finished, and what they found."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

from isoflop import storage
from isoflop.analysis import notes, results
from isoflop.analysis.terms import flops_text
from isoflop.errors import UserError
from isoflop.models.config import auto_dtype
from isoflop.study.cells import Cell, Readout
from isoflop.study.plan import Plan
from isoflop.study.sweep import Sweep, SweepResult
from isoflop.training import run_folder
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.run import Run

FORMAT_VERSION = 1
SCORES_NAME = "scores.json"
OUTCOME_NAME = "rates.json"

_KINDS = ("pretrain", "trunk", "finetune", "search")


class StudyFolder:
    """A job's folder ends in its key. The words before the key are only for people."""

    def __init__(self, plan: Plan) -> None:
        self.path, self.plan = storage.path_of(plan.study.model_dir), plan
        if (self.path / results.FILE_NAME).exists() and not (self.path / notes.FILE_NAME).exists():
            raise UserError(
                f"{self.path} has a {results.FILE_NAME} that no study here wrote. Choose another "
                "MODEL_DIR."
            )
        self._by_key = {
            (folder.parent.name, folder.name.rpartition("-")[2]): folder for folder in self.jobs()
        }
        self._settled: dict[Cell, Cell] = {}
        self._scores: dict[str, dict[str, Any]] = {}
        self._auto_dtypes: dict[epath.Path, str | None] = {}

    def jobs(self) -> Iterator[epath.Path]:
        """Those of earlier configs too."""
        for kind in _KINDS:
            if (self.path / kind).is_dir():
                yield from sorted((self.path / kind).iterdir())

    def pretraining(self, cell: Cell) -> epath.Path:
        return self._place("pretrain", _label(cell), cell.key)

    def trunk(self, cell: Cell, stem: Run) -> epath.Path:
        return self._place("trunk", _label(cell), stem.config_key)

    def readout(self, cell: Cell, readout: Readout) -> epath.Path:
        label = f"{_label(cell)}-{readout.task[-40:]}-seed{readout.run.training.seed}"
        return self._place("finetune", label, readout.key)

    def pretrained(self, cell: Cell) -> Checkpoint | None:
        """The cell's last checkpoint, if its pretraining has reached it."""
        if isinstance(cell.pretraining, Checkpoint):
            return cell.pretraining
        return last_checkpoint(cell.pretraining, self.pretraining(cell))

    def unscored(self, cell: Cell) -> list[Readout]:
        return [readout for readout in cell.readouts if not self.scores(cell, readout)]

    def scores(self, cell: Cell, readout: Readout) -> dict[str, Any] | None:
        """The `status` and, by metric, the columns of results.csv. None until it is finished."""
        file = self.readout(cell, readout) / SCORES_NAME
        if readout.key not in self._scores and file.exists():
            self._scores[readout.key] = storage.read_versioned(file, FORMAT_VERSION)
        return self._scores.get(readout.key)

    def record_scores(
        self, cell: Cell, readout: Readout, status: str, scores: dict[str, Any]
    ) -> None:
        content = {"format_version": FORMAT_VERSION, "status": status, "scores": scores}
        storage.write_json(self.readout(cell, readout) / SCORES_NAME, content)

    def outcome(self, search: Sweep) -> SweepResult | None:
        file = self._outcome_file(search)
        return (
            SweepResult.of(storage.read_versioned(file, FORMAT_VERSION)) if file.exists() else None
        )

    def record_outcome(self, search: Sweep, outcome: SweepResult) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(outcome)}
        storage.write_json(self._outcome_file(search), content)

    def settled(self, cell: Cell) -> Cell | None:
        """One of the plan's cells as it is to be run, or None while its rates are not chosen."""
        if (search := self.plan.search_for(cell)) is None:
            return cell
        if cell not in self._settled and (outcome := self.outcome(search)):
            self._settled[cell] = outcome.applied_to(cell)
        return self._settled.get(cell)

    def left(self, cell: Cell) -> tuple[bool, int]:
        """Whether one of the plan's cells is still to be pretrained, and its open read-outs."""
        if (settled := self.settled(cell)) is None:
            return cell.run is not None, len(cell.readouts)
        unscored = len(self.unscored(settled))
        return bool(unscored) and not self.pretrained(settled), unscored

    def auto_dtypes(self) -> list[str]:
        """What the dtype "auto" meant to those of the plan's jobs that have begun."""
        present = set(self.jobs())
        for cell in (*self.plan.trials, *filter(None, map(self.settled, self.plan.cells))):
            trunk = [self.trunk(cell, cell.stem)] if cell.stem else []
            readouts = (self.readout(cell, readout) for readout in cell.readouts)
            for job in present.intersection((*trunk, self.pretraining(cell), *readouts)):
                if not self._auto_dtypes.get(job):
                    self._auto_dtypes[job] = run_folder.auto_dtype_of(job)
        return sorted(set(filter(None, self._auto_dtypes.values())))

    def require_same_dtype(self) -> None:
        """Refuses to add a CPU's jobs to those of an accelerator, or the reverse."""
        begun, here = self.auto_dtypes(), auto_dtype()
        if begun and here not in begun:
            run_folder.refuse_other_dtype(self.path, begun[0], here)

    def _outcome_file(self, search: Sweep) -> epath.Path:
        return self._place("search", search.samples[0].arm[:40], search.key) / OUTCOME_NAME

    def _place(self, kind: str, label: str, key: str) -> epath.Path:
        name = re.sub(r"[^\w.-]+", "_", label).lstrip(".-")
        return self._by_key.setdefault((kind, key), self.path / kind / f"{name}-{key}")


def last_checkpoint(run: Run, folder: epath.Path) -> Checkpoint | None:
    newest = Checkpoint.newest(folder)
    return newest if newest and newest.folder.name == str(run.steps) else None


def _label(cell: Cell) -> str:
    budget = f"-{flops_text(cell.budget)}" if cell.budget else ""
    return f"{cell.arm[:40]}{budget}-seed{cell.seed}"

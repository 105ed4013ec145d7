"""A study's folder: where each job lives, which jobs are finished, and what they scored."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd
from etils import epath

from isoflop import storage
from isoflop.errors import UserError
from isoflop.evaluation import notes, results
from isoflop.evaluation.notes import Notes
from isoflop.evaluation.verdicts import flops_text
from isoflop.launch.study_plan import Cell, Plan, Readout
from isoflop.training.checkpoints import Checkpoint

FORMAT_VERSION = 1
SCORES_NAME = "scores.json"
_COLUMNS = [*results.REQUIRED, *results.OPTIONAL, "resamples"]


class StudyFolder:
    """A job's folder ends in its key. The words before the key are only for people."""

    def __init__(self, plan: Plan) -> None:
        self.path = storage.path_of(plan.study.model_dir)
        self._plan = plan
        if (self.path / results.FILE_NAME).exists() and not (self.path / notes.FILE_NAME).exists():
            raise UserError(
                f"{self.path} has a {results.FILE_NAME} that no study here wrote. Choose another "
                "MODEL_DIR."
            )
        self._by_key = {
            folder.name.rpartition("-")[2]: folder
            for kind in ("pretrain", "finetune")
            if (self.path / kind).is_dir()
            for folder in (self.path / kind).iterdir()
        }
        # A job that arms share is named after them all, whichever of them asks for it first.
        for cell in plan.cells:
            self.pretraining(cell)
            for readout in cell.readouts:
                self.readout(cell, readout)

    def pretraining(self, cell: Cell) -> epath.Path:
        return self._place("pretrain", _label(cell), cell.key)

    def readout(self, cell: Cell, readout: Readout) -> epath.Path:
        label = f"{_label(cell)}-{readout.task[-40:]}-seed{readout.run.training.seed}"
        return self._place("finetune", label, readout.key)

    def pretrained(self, cell: Cell) -> Checkpoint | None:
        """The cell's last checkpoint, if its pretraining has reached it."""
        if isinstance(cell.pretraining, Checkpoint):
            return cell.pretraining
        newest = Checkpoint.newest(self.pretraining(cell))
        return newest if newest and newest.folder.name == str(cell.pretraining.steps) else None

    def unscored(self, cell: Cell) -> list[Readout]:
        return [readout for readout in cell.readouts if not self.is_scored(cell, readout)]

    def is_scored(self, cell: Cell, readout: Readout) -> bool:
        return (self.readout(cell, readout) / SCORES_NAME).exists()

    def record_scores(
        self, cell: Cell, readout: Readout, status: str, scores: dict[str, Any]
    ) -> None:
        """Marks the read-out as finished. `scores` has each metric's value and example error."""
        content = {"format_version": FORMAT_VERSION, "status": status, "scores": scores}
        storage.write_json(self.readout(cell, readout) / SCORES_NAME, content)

    def write_results(self) -> pd.DataFrame:
        """Rewrites results.csv with the finished jobs of the current plan, and no others."""
        planned = sum(len(cell.readouts) for cell in self._plan.cells)
        left = sum(len(self.unscored(cell)) for cell in self._plan.cells)
        unfinished = [f"This study is unfinished: {left} of {planned} read-outs are still to run."]
        Notes(self._plan.notes, unfinished if left else ()).write(self.path)
        table = pd.DataFrame(list(self._rows()), columns=_COLUMNS)
        results.write_results(self.path, table)
        return table

    def _place(self, kind: str, label: str, key: str) -> epath.Path:
        name = re.sub(r"[^\w.-]+", "_", label).lstrip(".-")
        return self._by_key.setdefault(key, self.path / kind / f"{name}-{key}")

    def _rows(self) -> Iterator[dict[str, Any]]:
        keys = {f"{variable}_key": key for variable, key in self._plan.keys.items()}
        for cell in self._plan.by_arm:
            for readout in cell.readouts:
                folder = self.readout(cell, readout)
                if not (folder / SCORES_NAME).exists():
                    continue
                finished = storage.read_versioned(folder / SCORES_NAME, FORMAT_VERSION)
                for metric in readout.exam.metrics:
                    yield results.OPTIONAL | {
                        "arm": cell.arm,
                        "budget": cell.budget,
                        "pretrain_flops": float(cell.flops),
                        "pretrain_seed": cell.seed,
                        "finetune_seed": readout.run.training.seed,
                        "task": readout.task,
                        "metric": metric,
                        "examples": readout.exam.examples,
                        "model": cell.model,
                        "convention": "executed" if cell.run else results.PUBLISHED,
                        "protocol": readout.protocol,
                        "over_finetune_seeds": self._plan.study.over_finetune_seeds,
                        "status": finished["status"],
                        "partial": readout.exam.partial,
                        "pretrain_run": f"pretrain/{self.pretraining(cell).name}"
                        if cell.run
                        else "",
                        "finetune_run": f"finetune/{folder.name}",
                        **keys,
                        **finished["scores"].get(metric, {"value": float("nan")}),
                    }


def _label(cell: Cell) -> str:
    budget = f"-{flops_text(cell.budget)}" if cell.budget else ""
    return f"{cell.arm[:40]}{budget}-seed{cell.seed}"

"""A study's folder: where each job's files are, and what the finished jobs found."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from isoflop import storage
from isoflop.analysis import notes, results
from isoflop.analysis.terms import flops_text
from isoflop.errors import UserError
from isoflop.models.config import auto_dtype
from isoflop.storage import PathLike
from isoflop.study.grid import GridPoint, Readout
from isoflop.study.learning_rate_sweep import Sweep, SweepResult
from isoflop.training import run_folder
from isoflop.training.checkpointing.checkpoints import Checkpoint

FORMAT_VERSION = 1
SCORES_NAME = "scores.json"
RATES_NAME = "rates.json"

_KINDS = ("pretrain", "trunk", "finetune", "search")


class StudyFolder:
    """Each job has a subfolder, named as in "pretrain/mlm-1e12-seed0-KEY".

    Only the key counts. The words before it are for people, and stay if an arm is renamed.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = storage.path_of(path)
        if (self.path / results.FILE_NAME).exists() and not (self.path / notes.FILE_NAME).exists():
            raise UserError(
                f"{self.path} has a {results.FILE_NAME} that no study here wrote. Choose another "
                "MODEL_DIR."
            )
        self._names = {_kind_and_key(name): name for name in self.subfolders()}
        self._scores: dict[str, dict[str, Any]] = {}
        self._auto_dtypes: dict[str, str | None] = {}

    def subfolders(self) -> Iterator[str]:
        """Yields the name of each job's that exists, those of earlier configs too."""
        for kind in _KINDS:
            if (self.path / kind).is_dir():
                yield from sorted(f"{kind}/{job.name}" for job in (self.path / kind).iterdir())

    def pretraining(self, point: GridPoint) -> str:
        return self._name("pretrain", _label(point), point.key)

    def trunk(self, point: GridPoint) -> str:
        assert point.trunk
        return self._name("trunk", _label(point), point.trunk.config_key)

    def readout(self, point: GridPoint, readout: Readout) -> str:
        label = f"{_label(point)}-{readout.spec.task[-40:]}-seed{readout.spec.seed}"
        return self._name("finetune", label, readout.built.key)

    def sweep(self, sweep: Sweep) -> str:
        return self._name("search", sweep.points[0].arm[:40], sweep.key)

    def locate(self, name: str) -> epath.Path:
        """Returns the path of the subfolder that has this name's key."""
        return self.path / self._names.setdefault(_kind_and_key(name), name)

    def checkpoint(self, name: str, step: int) -> Checkpoint | None:
        """Returns the run's newest checkpoint, if that is the one of `step`."""
        newest = Checkpoint.newest(self.locate(name))
        return newest if newest and newest.folder.name == str(step) else None

    def scores(self, name: str) -> dict[str, Any] | None:
        """Returns a finished read-out's `status` and, by metric, its columns of results.csv."""
        if name not in self._scores and (file := self.locate(name) / SCORES_NAME).exists():
            self._scores[name] = storage.read_versioned(file, FORMAT_VERSION)
        return self._scores.get(name)

    def write_scores(self, name: str, status: str, scores: dict[str, Any]) -> None:
        content = {"format_version": FORMAT_VERSION, "status": status, "scores": scores}
        storage.write_json(self.locate(name) / SCORES_NAME, content)

    def sweep_result(self, name: str) -> SweepResult | None:
        if not (file := self.locate(name) / RATES_NAME).exists():
            return None
        return SweepResult.of(storage.read_versioned(file, FORMAT_VERSION))

    def write_sweep_result(self, name: str, result: SweepResult) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(result)}
        storage.write_json(self.locate(name) / RATES_NAME, content)

    def auto_dtypes(self, names: Iterable[str]) -> list[str]:
        """Returns what the dtype "auto" meant to those of these runs that have begun."""
        begun = {_kind_and_key(name) for name in self.subfolders()}
        for name in names:
            if _kind_and_key(name) in begun and not self._auto_dtypes.get(name):
                self._auto_dtypes[name] = run_folder.auto_dtype_of(self.locate(name))
        return sorted(set(filter(None, self._auto_dtypes.values())))

    def require_same_dtype(self, names: Iterable[str]) -> None:
        """Refuses to go on with these runs on another kind of device than began them."""
        begun, here = self.auto_dtypes(names), auto_dtype()
        if begun and here not in begun:
            run_folder.refuse_other_dtype(self.path, begun[0], here)

    def _name(self, kind: str, label: str, key: str) -> str:
        label = re.sub(r"[^\w.-]+", "_", label).lstrip(".-")
        return self._names.setdefault((kind, key), f"{kind}/{label}-{key}")


def _kind_and_key(name: str) -> tuple[str, str]:
    kind, _, rest = name.partition("/")
    return kind, rest.rpartition("-")[2]


def _label(point: GridPoint) -> str:
    budget = f"-{flops_text(point.spec.budget)}" if point.spec.budget else ""
    return f"{point.arm[:40]}{budget}-seed{point.spec.seed}"

"""What a study is made of. Each part is keyed by all that decides its result."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from isoflop import settings
from isoflop.analysis.terms import flops_text
from isoflop.data.batching import Stream
from isoflop.evaluation.evaluator import Evaluator
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.duration import Duration
from isoflop.training.run import Run
from isoflop.workflows.jobs.finetuning import Tuning


@dataclasses.dataclass(frozen=True)
class Readout:
    """Learns a task from a pretrained model, and sits an exam.

    Attributes:
        protocol: the name of the way in which it learns.
        code: what is behind the exam's metrics.
        held_out: a second exam, on training examples that it did not learn.
    """

    arm: str
    task: str
    protocol: str
    tuning: Tuning
    exam: Evaluator
    code: Mapping[str, str]
    held_out: Evaluator | None = None

    @property
    def run(self) -> Run:
        return self.tuning.run

    @functools.cached_property
    def key(self) -> str:
        scored = self.exam.store.fingerprint, self.exam.examples, list(self.exam.metrics)
        return settings.fingerprint([self.run.config_key, *scored, self.code])

    def at(self, rate: float | None, after: Run | None = None) -> "Readout":
        """At another learning rate, or `after` another pretraining."""
        start = {"initial_checkpoint": end_of(after)} if after else {}
        run = dataclasses.replace(_at(self.run, rate), provenance={**self.run.provenance, **start})
        return dataclasses.replace(self, tuning=dataclasses.replace(self.tuning, run=run))


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One pretraining, at one budget and seed, and all its read-outs.

    A fixed point has a checkpoint in place of a run.

    Attributes:
        costs: other measures of the pretraining than its executed FLOPs.
    """

    model: str
    budget: float
    pretraining: Run | Checkpoint
    readouts: tuple[Readout, ...]
    gin_text: str | None = None
    costs: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def arm(self) -> str:
        """Several arms share a cell if they differ only in their read-out."""
        return ", ".join(dict.fromkeys(readout.arm for readout in self.readouts))

    @property
    def run(self) -> Run | None:
        return self.pretraining if isinstance(self.pretraining, Run) else None

    @property
    def seed(self) -> int:
        return self.run.training.seed if self.run else 0

    @property
    def flops(self) -> float:
        """All in its history, whether or not other cells share some of it."""
        return self.run.total_flops if self.run else self.budget

    @property
    def title(self) -> str:
        size = f"at {flops_text(self.budget)}" if self.budget else f"({self.model})"
        return f"{self.arm} {size}, seed {self.seed}"

    @functools.cached_property
    def key(self) -> str:
        return settings.fingerprint(self.pretraining.identity)

    @functools.cached_property
    def family(self) -> str:
        """A key that is the same at every budget and seed."""
        if self.run is None:
            return self.key
        training = dataclasses.replace(self.run.training, duration=Duration(), seed=0)
        return settings.fingerprint(self.run.identity | {"training": training})

    @functools.cached_property
    def stem(self) -> Run | None:
        """The trunk up to where this cell's decay leaves it, as a run of its own."""
        run = self.run
        shared = run and run.training.schedule.trunk(run.steps)
        if not run or not shared or isinstance(run.rows, Stream):  # Checkpoints lack its place.
            return None
        schedule, steps = shared
        training = dataclasses.replace(run.training, schedule=schedule, duration=Duration(steps))
        stem = dataclasses.replace(run, training=training)
        return stem if begins_like(run, stem) else None

    def at(self, rate: float | None, readouts: Iterable[Readout]) -> "Cell":
        """Pretrained at another learning rate, unless that is None, and with these read-outs."""
        if rate is None or self.run is None:
            return dataclasses.replace(self, readouts=tuple(readouts))
        run, text = _at(self.run, rate), self.gin_text or ""
        schedule = type(run.training.schedule).__name__
        name = "LEARNING_RATE" if "%LEARNING_RATE" in text else f"{schedule}.peak"
        return dataclasses.replace(
            self,
            pretraining=run,
            readouts=tuple(readout.at(None, after=run) for readout in readouts),
            gin_text=f"{text}{name} = {rate!r}\n",
        )


def merged(cells: Iterable[Cell]) -> tuple[Cell, ...]:
    """Each pretraining once, with the read-outs of all who share it."""
    firsts: dict[str, Cell] = {}
    readouts: dict[str, dict[tuple[str, str], Readout]] = {}
    for cell in cells:
        firsts.setdefault(cell.key, cell)
        readouts.setdefault(cell.key, {}).update({(r.arm, r.key): r for r in cell.readouts})
    return tuple(cell.at(None, readouts[key].values()) for key, cell in firsts.items())


def begins_like(longer: Run, shorter: Run) -> bool:
    """Whether they train the same objectives in the same steps. Those with stages do not."""
    taken, costs = longer.learner.objective.steps_taken, longer.cost.component_flops
    return all(
        taken(step, longer.steps, costs) == taken(step, shorter.steps, costs)
        for step in np.linspace(0, shorter.steps, 64, dtype=int).tolist()
    )


def end_of(run: Run) -> dict[str, Any]:
    """Identifies its last checkpoint, before there is one."""
    return {"run": run.config_key, "step": run.steps}


def _at(run: Run, rate: float | None) -> Run:
    if rate is None:
        return run
    schedule = dataclasses.replace(run.training.schedule, peak=rate)
    return dataclasses.replace(run, training=dataclasses.replace(run.training, schedule=schedule))

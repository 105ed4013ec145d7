"""Lays a study out as jobs, each keyed by all that decides its result. Nothing is trained here."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isoflop import settings
from isoflop.data.batching import Table
from isoflop.data.store import TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.evaluation.results import BASELINE, VARIES
from isoflop.evaluation.verdicts import flops_text
from isoflop.launch import user_code
from isoflop.launch.exams import Exam
from isoflop.launch.finetuning import FineTuning, Tuning
from isoflop.launch.gin_flags import GinFlags
from isoflop.launch.jobs import Corpora, warn_of_repeats
from isoflop.launch.study import Study
from isoflop.launch.study_arms import (
    Arm,
    differences,
    readout_settings,
    require_alike,
    resolve_study,
)
from isoflop.launch.task_data import Part, TaskData
from isoflop.models import TransformerConfig
from isoflop.objectives.learner import Learner
from isoflop.objectives.no_pretraining import NoPretraining
from isoflop.tasks.catalog import GROUPS, open_store, streams
from isoflop.training.checkpoints import Checkpoint
from isoflop.training.duration import Duration
from isoflop.training.optimizers import Adafactor
from isoflop.training.run import Run, Training
from isoflop.training.schedules import Constant

logger = logging.getLogger(__name__)

_BUDGET_TOLERANCE = 0.02


@dataclasses.dataclass(frozen=True)
class Readout:
    """Learns a task from a pretrained model, and sits an exam. `code` is behind its metrics."""

    task: str
    protocol: str
    tuning: Tuning
    exam: Exam
    code: Mapping[str, str]

    @property
    def run(self) -> Run:
        return self.tuning.run

    @functools.cached_property
    def key(self) -> str:
        scored = self.exam.store.fingerprint, self.exam.examples, list(self.exam.metrics)
        return settings.fingerprint([self.run.key, *scored, self.code])


@dataclasses.dataclass(frozen=True)
class Cell:
    """One arm at one budget and seed: its pretraining and all its read-outs.

    A fixed point has a checkpoint in place of a run.
    """

    arm: str
    model: str
    budget: float
    pretraining: Run | Checkpoint
    readouts: tuple[Readout, ...]
    gin_text: str | None = None

    @property
    def run(self) -> Run | None:
        return self.pretraining if isinstance(self.pretraining, Run) else None

    @property
    def key(self) -> str:
        return settings.fingerprint(self.pretraining.identity)

    @property
    def seed(self) -> int:
        return self.run.training.seed if self.run else 0

    @property
    def flops(self) -> float:
        return self.run.total_flops if self.run else self.budget


@dataclasses.dataclass(frozen=True)
class Plan:
    """A study's jobs.

    Attributes:
        by_arm: the cells of each arm. Two that differ only in their read-out have one key.
        keys: for each variable, what another study must have too to be merged with this one.
        notes: what else differs between the arms, and what to know of the tasks.
    """

    study: Study
    by_arm: tuple[Cell, ...]
    keys: Mapping[str, str]
    notes: tuple[str, ...]

    @functools.cached_property
    def cells(self) -> tuple[Cell, ...]:
        """What is to be run: each pretraining once, with the read-outs of all who share it."""
        sharers: dict[str, list[Cell]] = {}
        for cell in self.by_arm:
            sharers.setdefault(cell.key, []).append(cell)
        return tuple(
            dataclasses.replace(
                cells[0],
                arm=", ".join(dict.fromkeys(cell.arm for cell in cells)),
                readouts=tuple({r.key: r for cell in cells for r in cell.readouts}.values()),
            )
            for cells in sharers.values()
        )


def plan_study(flags: GinFlags) -> Plan:
    study, arms = resolve_study(flags)
    planner = _Planner(study)
    vocabularies = [(arm.name, {"tokens": planner.corpus(arm)[1].fingerprint}) for arm in arms]
    require_alike(study, "vocabulary", vocabularies, "Set VOCABULARY to give them one")
    by_arm = [(arm, list(planner.arm_cells(arm))) for arm in arms]
    _refuse_twins([its for _, its in by_arm])
    cells = [cell for _, its in by_arm for cell in its]
    cells += planner.fixed_cells()
    cells += planner.baseline_cells()
    samples = [(arm, run) for arm, (first, *_) in by_arm if (run := first.run)]
    remarks = dict.fromkeys(readout.exam.store.about["remark"] for readout in cells[0].readouts)
    notes = *_differences(samples), *_head_starts(samples, study), *filter(None, remarks)
    return Plan(study, tuple(cells), _keys(study, *samples[0]), notes)


def _refuse_twins(arms: Sequence[Sequence[Cell]]) -> None:
    for ones, others in itertools.combinations(arms, 2):
        if {cell.readouts[0].key for cell in ones} & {cell.readouts[0].key for cell in others}:
            raise UserError(
                f"The arms {ones[0].arm} and {others[0].arm} are the same run. Remove or change "
                "one."
            )


def _keys(study: Study, arm: Arm, run: Run) -> dict[str, str]:
    read = {name: value for name, value in run.provenance["data"].items() if name != "window"}
    shared = {
        "corpus": settings.fingerprint(read),
        "vocabulary": run.vocabulary.fingerprint,
        "protocol": settings.fingerprint([arm.protocol, study.split]),
    }
    return {name: VARIES if name in study.variables else key for name, key in shared.items()}


class _Planner:
    """Opens each data set once, however many cells read it."""

    def __init__(self, study: Study) -> None:
        self._study = study
        # Looked up first, so that a misspelt task fails before a corpus is tokenised.
        catalog, lengths = study.readout.catalog, study.readout.feature_lengths
        names = [task for name in study.tasks for task in GROUPS.get(name, [name])]
        self._tasks = {name: catalog.task(name, lengths) for name in names}
        if streamed := [name for name, source in self._tasks.items() if streams(source)]:
            raise UserError(
                f"{streamed[0]} makes its own tokens, and a study must give each arm the same text."
            )
        self._exam = functools.cache(Exam.of)
        self._corpora: dict[str, tuple[Corpora | TaskData, Vocabulary]] = {}
        self._stores: dict[tuple[str, str, str], TokenStore] = {}
        self._baselines: dict[str, tuple[TransformerConfig, Vocabulary]] = {}
        self._protocols: dict[str, FineTuning] = {study.readout.method: study.readout}
        self._protocols_of: dict[str, dict[str, None]] = {}

    def corpus(self, arm: Arm) -> tuple[Corpora | TaskData, Vocabulary]:
        job = arm.pretraining
        which = settings.fingerprint(
            [job.catalog, job.task, job.corpus, job.vocabulary_corpus, job.checkpoint]
        )
        which += settings.fingerprint(
            [job.mixing, job.objective, job.feature_lengths] if job.task else []
        )
        if which not in self._corpora:
            self._corpora[which] = job.open_corpus()
        return self._corpora[which]

    def arm_cells(self, arm: Arm) -> Iterator[Cell]:
        name, job, corpus = arm.name, arm.pretraining, self.corpus(arm)
        model = self._name_architecture(job.architecture, corpus[1])
        protocol = self._name_readout(arm.readout, name, model)
        for budget in sorted(arm.budgets):
            for seed in self._study.seeds:
                training = dataclasses.replace(
                    job.training, duration=Duration(flops=budget), seed=seed
                )
                try:
                    run = dataclasses.replace(job, training=training).plan(*corpus)
                    miss = run.total_flops / budget - 1
                    readouts = self._readouts_after(run, protocol)
                except UserError as error:
                    raise UserError(f"In the arm {name}: {error}") from None
                text = (
                    f"{arm.gin_text}\n# Set by the study:\nJOB = %PRETRAINING\n"
                    f"TRAIN_FLOPS = {budget!r}\nRANDOM_SEED = {seed}\n"
                )
                yield Cell(name, model, budget, run, readouts, text)
            warn_of_repeats(f"{name} at {flops_text(budget)}", run)
            if abs(miss) > _BUDGET_TOLERANCE:
                logger.warning(
                    "%s misses the budget %s by %+.0f%%: its steps are coarse. Lower BATCH_SIZE.",
                    name, flops_text(budget), 100 * miss,
                )  # fmt: skip

    def fixed_cells(self) -> Iterator[Cell]:
        study = self._study
        # With one pretraining, the study's seeds go to fine-tuning.
        seeds = sorted({*study.seeds, *study.finetune_seeds})
        for name, (path, flops) in (study.fixed_points or {}).items():
            given = Checkpoint.find(path)
            model = self._name_architecture(given.model, given.vocabulary)
            protocol = self._name_readout(study.readout, name, model)
            readouts = self._readouts(
                given.model, given.vocabulary, given.identity, seeds, protocol
            )
            yield Cell(name, model, flops, given, readouts)

    def baseline_cells(self) -> Iterator[Cell]:
        one_token = Table({"tokens": np.zeros((1, 1), np.int32), "length": np.ones(1, np.int32)})
        for name, (model, vocabulary) in self._baselines.items():
            for seed in self._study.seeds:
                # Nothing but the seed may matter to a run of no steps, so the rest is fixed.
                training = Training(
                    batch_size=1,
                    duration=Duration(steps=0),
                    optimizer=Adafactor(),
                    schedule=Constant(1),
                    seed=seed,
                )
                run = Run(
                    learner=Learner(model, vocabulary.ids, NoPretraining()),
                    training=training,
                    rows=one_token,
                    vocabulary=vocabulary,
                    provenance={},
                )
                for protocol in self._protocols_of[name]:
                    yield Cell(BASELINE, name, 0.0, run, self._readouts_after(run, protocol))

    def _name_architecture(self, model: TransformerConfig, vocabulary: Vocabulary) -> str:
        """Arms get one name, and so one baseline, if their untrained models are the same."""
        model = dataclasses.replace(model, dropout_rate=0)
        name, number = model.summary(), 1
        while True:
            other, its_vocabulary = self._baselines.setdefault(name, (model, vocabulary))
            if (other, its_vocabulary.fingerprint) == (model, vocabulary.fingerprint):
                return name
            number += 1
            name = f"{model.summary()} #{number}"

    def _name_readout(self, readout: FineTuning, arm: str, model: str) -> str:
        """An architecture gets a baseline for each way in which it is read out."""
        known = (name for name, other in self._protocols.items() if other == readout)
        name = next(known, f"{readout.method} as in {arm}")
        self._protocols[name] = readout
        self._protocols_of.setdefault(model, {})[name] = None
        return name

    def _readouts_after(self, run: Run, protocol: str) -> tuple[Readout, ...]:
        start = {"run": run.key, "step": run.steps}
        seeds = self._study.finetune_seeds
        return self._readouts(run.learner.model, run.vocabulary, start, seeds, protocol)

    def _readouts(
        self,
        model: TransformerConfig,
        vocabulary: Vocabulary,
        start: Any,
        seeds: Sequence[int],
        protocol: str,
    ) -> tuple[Readout, ...]:
        study, readout = self._study, self._protocols[protocol]
        readouts = []
        for task, source in self._tasks.items():
            train, scored = (
                self._store(task, split, vocabulary) for split in ("train", study.split)
            )
            for seed in seeds:
                training = dataclasses.replace(readout.training, seed=seed)
                job = dataclasses.replace(readout, training=training)
                tuning = job.plan(TaskData((Part(source, train),)), model, vocabulary, start)
                exam = self._exam(tuning.run.learner, source, scored, study.max_examples)
                modules = job.catalog.modules or () if exam.own_metrics else ()
                readouts.append(
                    Readout(task, protocol, tuning, exam, user_code.fingerprints(modules=modules))
                )
        return tuple(readouts)

    def _store(self, task: str, split: str, vocabulary: Vocabulary) -> TokenStore:
        which = task, split, vocabulary.fingerprint
        if which not in self._stores:
            self._stores[which] = open_store(self._tasks[task], split, vocabulary, labelled=True)
        return self._stores[which]


def _head_starts(runs: Sequence[tuple[Arm, Run]], study: Study) -> Iterator[str]:
    for arm, run in runs:
        if run.start:
            yield f"{arm.name} goes on from {run.start.folder}, whose own FLOPs are not counted."
    for name in study.fixed_points or {}:
        yield (
            f"{name} is a fixed point, with a corpus and a vocabulary of its own. Its FLOPs are as "
            "published, and its interval leaves out the variation of pretraining."
        )


def _differences(runs: Sequence[tuple[Arm, Run]]) -> Iterator[str]:
    """Each setting outside the objective on which the arms disagree."""
    configs = [
        (arm.name, settings.flatten(settings.describe(run.identity))
         | settings.flatten(readout_settings(arm.readout), "readout")
         | {"weights": f"{run.cost.total_parameters:,}"})
        for arm, run in runs
    ]  # fmt: skip
    follows_from_objective = ("objective.", "code.", "training.duration.", "data.window")
    for difference in differences(configs):
        if not difference.startswith(follows_from_objective):
            yield f"The arms also differ in {difference}."

"""Lays a study out as jobs, each keyed by all that decides its result. Nothing is trained here."""

import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from isoflop import settings
from isoflop.data.batching import Table
from isoflop.data.store import TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.evaluation.results import BASELINE
from isoflop.evaluation.verdicts import flops_text
from isoflop.launch import gin_config, gin_sources, user_code
from isoflop.launch.exams import Exam
from isoflop.launch.finetuning import Tuning
from isoflop.launch.gin_config import Resolved
from isoflop.launch.gin_flags import GinFlags
from isoflop.launch.jobs import Corpora, Pretraining, warn_of_repeats
from isoflop.launch.study import Study
from isoflop.launch.task_data import Part, TaskData
from isoflop.models import TransformerConfig
from isoflop.objectives.learner import Learner
from isoflop.objectives.no_pretraining import NoPretraining
from isoflop.tasks.catalog import GROUPS, open_store, streams
from isoflop.training import sharding
from isoflop.training.checkpoints import Checkpoint
from isoflop.training.duration import Duration
from isoflop.training.optimizers import Adafactor
from isoflop.training.run import Run, Training
from isoflop.training.schedules import Constant

logger = logging.getLogger(__name__)

_BASE = ("runs/study.gin",)
_SET_BY_THE_STUDY = {
    "TRAIN_STEPS": "BUDGETS", "TRAIN_FLOPS": "BUDGETS", "TRAIN_TOKENS": "BUDGETS",
    "TRAIN_EPOCHS": "BUDGETS", "RANDOM_SEED": "SEEDS",
}  # fmt: skip
_BUDGET_TOLERANCE = 0.02


@dataclasses.dataclass(frozen=True)
class Readout:
    """Learns a task from a pretrained model, and sits an exam. `code` is behind its metrics."""

    task: str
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
    """`notes` says what else differs between the arms, and what to know of the tasks."""

    study: Study
    cells: tuple[Cell, ...]
    notes: tuple[str, ...]


def plan_study(flags: GinFlags) -> Plan:
    study, arms = _resolve(flags)
    planner = _Planner(study)
    cells = [cell for name, arm in arms.items() for cell in planner.arm_cells(name, arm)]
    first = study.budgets[0], study.seeds[0]
    samples = {c.arm: c.run for c in cells if c.run and (c.budget, c.seed) == first}
    for (one, run), (other, same) in itertools.combinations(samples.items(), 2):
        if run.key == same.key:
            raise UserError(f"The arms {one} and {other} are the same run. Remove or change one.")
    if len({run.vocabulary.fingerprint for run in samples.values() if not run.start}) > 1:
        logger.warning("The arms have different vocabularies. To give them one, set VOCABULARY.")
    cells += planner.fixed_cells()
    cells += planner.baseline_cells()
    remarks = dict.fromkeys(readout.exam.store.about["remark"] for readout in cells[0].readouts)
    notes = *_differences(samples), *_head_starts(samples, study), *filter(None, remarks)
    return Plan(study, tuple(cells), notes)


def _resolve(flags: GinFlags) -> tuple[Study, dict[str, Resolved]]:
    sources = gin_sources.collect(flags, _BASE)
    for source in sources:  # A dict would keep the last of two arms of one name.
        written = re.search(r"^ARMS\s*=\s*\{(.*?)\}\s*$", source.text, re.MULTILINE | re.DOTALL)
        names = re.findall(r"""(?:^|,)\s*['"]([^'"]+)['"]\s*:""", written[1] if written else "")
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"{source.name}: ARMS names {twice[0]} twice.")
    shared = gin_config.resolve(sources, unneeded=["OBJECTIVE"])
    study = shared.value
    if not isinstance(study, Study):
        raise UserError("This config is not a study. Use `isoflop train` or `isoflop eval`.")
    arms = {}
    for name, parts in study.arms.items():
        try:
            arms[name] = gin_config.resolve(gin_sources.collect(flags, _BASE, parts), "PRETRAINING")
        except UserError as error:
            raise UserError(f"In the arm {name}: {error}") from None
    for arm in arms.values():
        for (macro, _), place in arm.set_by_user.items():
            if macro in _SET_BY_THE_STUDY:
                raise UserError(
                    f"{place}: a study sets {macro} itself. Use {_SET_BY_THE_STUDY[macro]}."
                )
    for name, arm in arms.items():
        for key, place in arm.set_by_user.items() - shared.set_by_user.items():
            if not arm.uses(key):
                gin_config.check_all_used([dataclasses.replace(arm, set_by_user={key: place})])
                raise UserError(f"{place}: {key[0]} has no effect on how the arm {name} pretrains.")
    gin_config.check_all_used([shared, *arms.values()])
    return study, arms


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

    def arm_cells(self, name: str, arm: Resolved) -> Iterator[Cell]:
        job: Pretraining = arm.value
        which = settings.fingerprint([job.catalog, job.task, job.corpus, job.checkpoint])
        which += settings.fingerprint(
            [job.mixing, job.objective, job.feature_lengths] if job.task else []
        )
        if which not in self._corpora:
            self._corpora[which] = job.open_corpus()
        corpus = self._corpora[which]
        model = self._name_architecture(job.architecture, corpus[1])
        for budget in sorted(self._study.budgets):
            for seed in self._study.seeds:
                training = dataclasses.replace(
                    job.training, duration=Duration(flops=budget), seed=seed
                )
                try:
                    sharding.check_batch_size(training.batch_size)
                    run = dataclasses.replace(job, training=training).plan(*corpus)
                    miss = run.total_flops / budget - 1
                except UserError as error:
                    raise UserError(f"In the arm {name}: {error}") from None
                text = (
                    f"{arm.text}\n# Set by the study:\nJOB = %PRETRAINING\n"
                    f"TRAIN_FLOPS = {budget!r}\nRANDOM_SEED = {seed}\n"
                )
                yield Cell(name, model, budget, run, self._readouts_after(run), text)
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
            readouts = self._readouts(given.model, given.vocabulary, given.identity, seeds)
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
                yield Cell(BASELINE, name, 0.0, run, self._readouts_after(run))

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

    def _readouts_after(self, run: Run) -> tuple[Readout, ...]:
        start = {"run": run.key, "step": run.steps}
        return self._readouts(run.learner.model, run.vocabulary, start, self._study.finetune_seeds)

    def _readouts(
        self, model: TransformerConfig, vocabulary: Vocabulary, start: Any, seeds: Sequence[int]
    ) -> tuple[Readout, ...]:
        study = self._study
        readouts = []
        for task, source in self._tasks.items():
            train, scored = (
                self._store(task, split, vocabulary) for split in ("train", study.split)
            )
            for seed in seeds:
                training = dataclasses.replace(study.readout.training, seed=seed)
                job = dataclasses.replace(study.readout, training=training)
                tuning = job.plan(TaskData((Part(source, train),)), model, vocabulary, start)
                exam = self._exam(tuning.run.learner, source, scored, study.max_examples)
                modules = job.catalog.modules or () if exam.own_metrics else ()
                readouts.append(
                    Readout(task, tuning, exam, user_code.fingerprints(modules=modules))
                )
        sharding.check_batch_size(study.readout.training.batch_size)
        return tuple(readouts)

    def _store(self, task: str, split: str, vocabulary: Vocabulary) -> TokenStore:
        which = task, split, vocabulary.fingerprint
        if which not in self._stores:
            self._stores[which] = open_store(self._tasks[task], split, vocabulary, labelled=True)
        return self._stores[which]


def _head_starts(runs: Mapping[str, Run], study: Study) -> Iterator[str]:
    for arm, run in runs.items():
        if run.start:
            yield f"{arm} goes on from {run.start.folder}, whose own FLOPs are not counted."
    for name in study.fixed_points or {}:
        yield (
            f"{name} is a fixed point, with a corpus and a vocabulary of its own. Its FLOPs are as "
            "published, and its interval leaves out the variation of pretraining."
        )


def _differences(runs: Mapping[str, Run]) -> Iterator[str]:
    """Each setting outside the objective on which the arms disagree."""
    configs = {
        arm: settings.flatten(settings.describe(run.identity))
        | {"weights": f"{run.cost.total_parameters:,}"}
        for arm, run in runs.items()
    }
    follows_from_objective = ("objective.", "code.", "training.duration.", "data.window")
    for name in dict.fromkeys(name for config in configs.values() for name in config):
        arms_by_value: dict[str, list[str]] = {}
        for arm, config in configs.items():
            arms_by_value.setdefault(str(config.get(name)), []).append(arm)
        if len(arms_by_value) > 1 and not name.startswith(follows_from_objective):
            sides = [f"{value} ({', '.join(arms)})" for value, arms in arms_by_value.items()]
            yield f"The arms also differ in {name}: {'; '.join(sides)}."

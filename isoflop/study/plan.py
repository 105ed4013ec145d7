"""Lays a study out as jobs. Nothing is trained here."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from isoflop import settings, storage
from isoflop.analysis.terms import BASELINE, flops_text
from isoflop.config.gin_flags import GinFlags
from isoflop.data.batching import ArrayRows
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.models import TransformerConfig
from isoflop.objectives.learner import Learner
from isoflop.objectives.no_pretraining import NoPretraining
from isoflop.study import notes as study_notes
from isoflop.study import trunk
from isoflop.study.arms import Arm, require_alike, resolve_study
from isoflop.study.cells import Cell, Readout, merged
from isoflop.study.design import Study
from isoflop.study.readouts import ReadoutPlanner
from isoflop.study.sweep import Sweep, searches
from isoflop.tasks import preparation
from isoflop.tasks.training_data import TaskData
from isoflop.training.checkpointing import bucket_checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.cost import conventions
from isoflop.training.duration import Duration
from isoflop.training.optimizers import Adafactor
from isoflop.training.run import Run, Training
from isoflop.training.schedules import Constant
from isoflop.workflows.jobs import Corpora, warn_of_repeats
from isoflop.workflows.jobs.finetuning import FineTuning

logger = logging.getLogger(__name__)

_BUDGET_TOLERANCE = 0.02


@dataclasses.dataclass(frozen=True)
class Plan:
    """A study's jobs.

    Attributes:
        cells: each distinct pretraining. One with a search has the lowest rates for now.
        searches: by family.
        keys: for each variable, what another study must have too to be merged with this one.
        notes: what else differs between the arms, and what to know of the tasks.
    """

    study: Study
    cells: tuple[Cell, ...]
    searches: Mapping[str, Sweep]
    keys: Mapping[str, str]
    notes: tuple[str, ...]

    @property
    def trials(self) -> list[Cell]:
        return [trial for search in self.searches.values() for trial in search.trials]

    @functools.cached_property
    def chains(self) -> list[list[Cell]]:
        return trunk.chains(self.cells)

    def search_for(self, cell: Cell) -> Sweep | None:
        """That which one of `cells` waits for. A trial waits for none."""
        search = self.searches.get(cell.family)
        return search if search and cell in self.cells else None

    def flops(self) -> dict[str, float]:
        """What it takes to pretrain, to search and to read out, with a trunk counted once."""

        def reading(cells: Sequence[Cell]) -> int:
            return sum(readout.run.total_flops for cell in cells for readout in cell.readouts)

        pieces = [piece for chain in self.chains for piece in trunk.new_flops(chain)]
        return {
            "pretrain": sum(map(sum, pieces)),
            "search": sum(trial.flops for trial in self.trials if trial.run) + reading(self.trials),
            self.study.readout.method: reading(self.cells),
        }


def plan_study(flags: GinFlags, dry_run: bool = False) -> Plan:
    """Prepares the study's data, and lays out its jobs. A dry run leaves MODEL_DIR alone."""
    study, arms = resolve_study(flags)
    model_dir = storage.path_of(study.model_dir)
    if dry_run:
        return _plan(study, arms)
    bucket_checkpoints.require_writable(model_dir)
    with preparation.shared_in(model_dir):
        return _plan(study, arms)


def _plan(study: Study, arms: Sequence[Arm]) -> Plan:
    planner = _Planner(study)
    vocabularies = [(arm.name, {"tokens": planner.corpus(arm)[1].fingerprint}) for arm in arms]
    require_alike(study, "vocabulary", vocabularies, "Set VOCABULARY to give them one")
    by_arm = [list(planner.arm_cells(arm)) for arm in arms]
    for ones, others in itertools.combinations(by_arm, 2):
        one, other = ones[0], others[0]
        if (one.arm, one.model) == (other.arm, other.model):
            raise UserError(f"Two SIZES give {one.arm} the same model. Remove or change one.")
        if {cell.readouts[0].key for cell in ones} & {cell.readouts[0].key for cell in others}:
            raise UserError(
                f"The arms {one.arm} and {other.arm} are the same run. Remove or change one."
            )
    cells = merged(itertools.chain(*by_arm, planner.fixed_cells(), planner.baseline_cells()))

    samples = [(arm, run) for arm, its in zip(arms, by_arm, strict=True) if (run := its[0].run)]
    samples = samples[:: len(study.sizes) or 1]
    remarks = dict.fromkeys(readout.exam.store.about["remark"] for readout in cells[0].readouts)
    notes = *study_notes.about(study, samples, cells), *filter(None, remarks)
    found = searches(study, planner.search_samples(arms)) if study.search_budget else {}
    return Plan(study, cells, found, study_notes.keys(study, *samples[0]), notes)


class _Planner:
    """Opens each corpus once, however many cells read it."""

    def __init__(self, study: Study) -> None:
        self._study = study
        # First, so that a misspelt task fails before a corpus is tokenised.
        self._readouts = ReadoutPlanner(study)
        self._corpora: dict[str, tuple[Corpora | TaskData, Vocabulary]] = {}
        self._baselines: dict[str, tuple[TransformerConfig, Vocabulary]] = {}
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
        for budget in sorted(arm.budgets):
            cells = [self._arm_cell(arm, budget, seed) for seed in self._study.seeds]
            yield from cells
            assert cells[0].run
            warn_of_repeats(f"{arm.name} at {flops_text(budget)}", cells[0].run)
            if abs(miss := cells[0].flops / budget - 1) > _BUDGET_TOLERANCE:
                logger.warning(
                    "%s misses the budget %s by %+.0f%%: its steps are coarse. Lower BATCH_SIZE.",
                    arm.name, flops_text(budget), 100 * miss,
                )  # fmt: skip

    def fixed_cells(self, trial: bool = False) -> Iterator[Cell]:
        study = self._study
        # With one pretraining, the study's seeds go to fine-tuning.
        seeds = study.search_seeds if trial else sorted({*study.seeds, *study.finetune_seeds})
        for name, (path, flops) in (study.fixed_points or {}).items():
            given = Checkpoint.find(path)
            model = self._name_architecture(given.model, given.vocabulary)
            protocol = self._name_readout(study.readout, name, model)
            yield Cell(model, flops, given, self._readouts.of(name, given, protocol, seeds, trial))

    def baseline_cells(self, trial: bool = False) -> Iterator[Cell]:
        one_token = ArrayRows(
            {"tokens": np.zeros((1, 1), np.int32), "length": np.ones(1, np.int32)}
        )
        for name, (model, vocabulary) in self._baselines.items():
            for seed in self._study.search_seeds if trial else self._study.seeds:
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
                    yield Cell(name, 0.0, run, self._after(BASELINE, run, protocol, trial))

    def search_samples(self, arms: Sequence[Arm]) -> Iterator[Cell]:
        """On seeds of their own, so that no reported run was picked for its luck."""
        assert self._study.search_budget
        for arm, seed in itertools.product(arms, self._study.search_seeds):
            yield self._arm_cell(arm, self._study.search_budget, seed, trial=True)
        yield from self.fixed_cells(trial=True)
        yield from self.baseline_cells(trial=True)

    def _arm_cell(self, arm: Arm, budget: float, seed: int, trial: bool = False) -> Cell:
        job, corpus = arm.pretraining, self.corpus(arm)
        model = self._name_architecture(job.architecture, corpus[1])
        protocol = self._name_readout(arm.readout, arm.name, model)
        training = dataclasses.replace(job.training, duration=Duration(flops=budget), seed=seed)
        try:
            run = dataclasses.replace(job, training=training).plan(*corpus)
            costs = _costs(run, job.feature_lengths["inputs"])
        except UserError as error:
            raise UserError(f"In the arm {arm.name}: {error}") from None
        text = (
            f"{arm.gin_text}\n# Set by the study:\nJOB = %PRETRAINING\n"
            f"TRAIN_FLOPS = {budget!r}\nRANDOM_SEED = {seed}\n"
        )
        return Cell(model, budget, run, self._after(arm.name, run, protocol, trial), text, costs)

    def _after(self, arm: str, run: Run, protocol: str, trial: bool) -> tuple[Readout, ...]:
        seeds = [run.training.seed] if trial else self._study.finetune_seeds
        return self._readouts.of(arm, run, protocol, seeds, trial)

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
        name = self._readouts.name(readout, arm)
        self._protocols_of.setdefault(model, {})[name] = None
        return name


def _costs(run: Run, length: int) -> dict[str, float]:
    parameters, tokens = run.cost.total_parameters, round(run.steps * run.cost.tokens)
    try:
        electra = sum(conventions.electra(run.learner, run.training.batch_size, length).values())
    except UserError:  # The formula does not cover this objective.
        electra = math.nan
    return {
        "flops_electra": float(run.steps * electra),
        "flops_6nd": float(sum(conventions.six_nd(parameters, tokens).values())),
        "pretrain_tokens": tokens,
        "parameters": parameters,
    }

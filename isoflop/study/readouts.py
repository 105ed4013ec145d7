"""Plans how a study's models learn its tasks, and on what they are examined."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from isoflop.data.store import TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.evaluation.evaluator import Evaluator
from isoflop.study.cells import Readout, end_of
from isoflop.study.design import Study
from isoflop.tasks.built_in import GROUPS
from isoflop.tasks.sources import open_store, streams
from isoflop.tasks.training_data import MixtureComponent, TaskData
from isoflop.training import user_code
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.run import Run
from isoflop.workflows.jobs.finetuning import FineTuning, Tuning


class ReadoutPlanner:
    """Opens each task once, however many models learn it."""

    def __init__(self, study: Study) -> None:
        self._study = study
        catalog, lengths = study.readout.catalog, study.readout.feature_lengths
        names = [task for name in study.tasks for task in GROUPS.get(name, [name])]
        self._tasks = {name: catalog.task(name, lengths) for name in names}
        if streamed := [name for name, source in self._tasks.items() if streams(source)]:
            raise UserError(
                f"{streamed[0]} makes its own tokens, and a study must give each arm the same text."
            )
        self._exam = functools.cache(Evaluator.of)
        self._stores: dict[tuple[str, str, str], TokenStore] = {}
        self._protocols: dict[str, FineTuning] = {study.readout.method: study.readout}

    def name(self, readout: FineTuning, arm: str) -> str:
        """A way of reading out that is not the study's own is named after its first arm."""
        known = (name for name, other in self._protocols.items() if other == readout)
        name = next(known, f"{readout.method} as in {arm}")
        if self._protocols.setdefault(name, readout) != readout:
            raise UserError(f"The SIZES of {arm} differ in their read-out. Make them arms instead.")
        return name

    def of(
        self, arm: str, after: Run | Checkpoint, protocol: str, seeds: Sequence[int], trial: bool
    ) -> tuple[Readout, ...]:
        """A `trial` is examined on held-out examples only, and one of several sizes on both."""
        study, readout, vocabulary = self._study, self._protocols[protocol], after.vocabulary
        if isinstance(after, Run):
            model, start = after.learner.model, end_of(after)
        else:
            model, start = after.model, after.identity
        readouts = []
        for task, source in self._tasks.items():
            if readout.choose_on:
                self._refuse_if_reported(task, readout.choose_on, vocabulary)
            data = TaskData((MixtureComponent(source, self._store(task, "train", vocabulary)),))
            plan = functools.partial(
                FineTuning.plan, data=data, model=model, vocabulary=vocabulary, start=start
            )
            for seed in seeds:
                training = dataclasses.replace(readout.training, seed=seed)
                job = dataclasses.replace(readout, training=training)
                holds_out = trial or len(study.sizes) > 1
                tuning, held_out = _holding_out(job, plan) if holds_out else (plan(job), None)
                if trial and held_out:
                    exam, held_out = held_out, None
                else:
                    scored = self._store(task, study.split, vocabulary)
                    exam = self._exam(tuning.run.learner, source, scored, study.max_examples)
                modules = job.catalog.modules or () if exam.own_metrics else ()
                code = user_code.fingerprints(modules=modules)
                readouts.append(Readout(arm, task, protocol, tuning, exam, code, held_out))
        return tuple(readouts)

    def _refuse_if_reported(self, task: str, split: str, vocabulary: Vocabulary) -> None:
        """By content, as one split can stand in for another."""
        chosen_on, reported = (self._store(task, s, vocabulary) for s in (split, self._study.split))
        if chosen_on.fingerprint == reported.fingerprint:
            raise UserError(
                f"A study chooses nothing on the examples that it reports, and the {split} split "
                f"of {task} holds those. Unset choose_on."
            )

    def _store(self, task: str, split: str, vocabulary: Vocabulary) -> TokenStore:
        which = task, split, vocabulary.fingerprint
        if which not in self._stores:
            self._stores[which] = open_store(self._tasks[task], split, vocabulary, labelled=True)
        return self._stores[which]


def _holding_out(job: FineTuning, plan: Callable[[FineTuning], Tuning]) -> tuple[Tuning, Evaluator]:
    """It holds out what a choice among checkpoints would, whether or not it makes one."""
    if job.candidates > 1:
        tuning = plan(job)
        return tuning, next(iter(tuning.choosers.values()))
    choosing = plan(dataclasses.replace(job, candidates=2, choose_on=None))
    (exam,), run = choosing.choosers.values(), choosing.run
    training = dataclasses.replace(run.training, checkpoint_period=job.training.checkpoint_period)
    provenance = {**run.provenance, "checkpoint": "last"}
    return Tuning(dataclasses.replace(run, training=training, provenance=provenance), {}), exam

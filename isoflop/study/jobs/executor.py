"""Does a job's work in this process: pretrains, fine-tunes and scores, or picks rates."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from etils import epath

from isoflop import caveats
from isoflop.analysis.statistics import resamples
from isoflop.errors import DivergedError, FailedError
from isoflop.evaluation.collapse import has_collapsed
from isoflop.evaluation.evaluator import Evaluator
from isoflop.evaluation.scoring import Answers
from isoflop.objectives.learner import Params
from isoflop.study import trunk
from isoflop.study.folder import StudyFolder
from isoflop.study.jobs.cost import Meter
from isoflop.study.jobs.job import Job, PickRatesJob, PretrainingJob, ReadoutJob
from isoflop.study.learning_rate_sweep import pick_rates
from isoflop.study.runs import RunBuilder
from isoflop.training import trainer
from isoflop.training.checkpointing import checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import hosts
from isoflop.training.run import Run
from isoflop.workflows.jobs import params_of
from isoflop.workflows.progress import ProgressTracker

# How many read-outs are taken to share a compiled step, which decides how a step is compiled. With
# the true count, adding an arm or a seed would change the rounding of the others.
_READOUTS_ALIKE = 10


@dataclasses.dataclass(frozen=True)
class JobExecutor:
    """Every host runs each job, so whatever a job writes goes through `hosts.on_first`."""

    folder: StudyFolder
    builder: RunBuilder
    meter: Meter
    progress: ProgressTracker

    def __call__(self, job: Job) -> str:
        """Runs a job whose needs are finished, and returns a line on how it went."""
        match job:
            case PretrainingJob():
                return self._pretrain(job)
            case ReadoutJob():
                return self._read_out(job)
            case PickRatesJob():
                return hosts.on_first(lambda: self._pick_rates(job))
        raise FailedError("Its learning rates were not known yet.")

    def is_as_planned(self, job: Job) -> bool:
        """Opens the job's data, and returns whether the run still has the key that was planned."""
        match job:
            case PretrainingJob():
                return self._run_of(job).config_key == job.run_key
            case ReadoutJob():
                return self.builder.readout(job.spec).key == job.run_key
        return True

    def _run_of(self, job: PretrainingJob) -> Run:
        run = self.builder.trunk(job.spec) if job.is_trunk else self.builder.pretraining(job.spec)
        assert isinstance(run, Run)
        return run

    def _pretrain(self, job: PretrainingJob) -> str:
        run, folder = self._run_of(job), self.folder.locate(job.output.name)
        if job.start and (start := self.folder.checkpoint(job.start.name, job.start.steps)):
            trunk.branch_from(start, run, folder)
        try:
            self._train(job.title, run, folder, job.gin_text)
        except DivergedError as error:
            self._mark_diverged(name for branch in job.branches for name in branch.readouts)
            return f"diverged. {error}"
        return f"{run.steps:,} steps"

    def _read_out(self, job: ReadoutJob) -> str:
        readout, folder = self.builder.readout(job.spec), self.folder.locate(job.output)
        start = self.builder.pretraining(job.spec.pretraining)
        if job.start:
            start = self.folder.checkpoint(job.start.name, job.start.steps) or start
        assert isinstance(start, Checkpoint), "A read-out waits for its pretraining."
        run = dataclasses.replace(readout.run, start=start, alike=_READOUTS_ALIKE)
        chooses = bool(readout.tuning.choosers)
        try:
            params = self._train(job.title, run, folder, save_last=chooses)
        except DivergedError:
            self._mark_diverged([job.output])
            return "diverged"

        evaluators = list(filter(None, (readout.evaluator, readout.held_out)))
        choosers = [*readout.tuning.choosers.values()] * len(Checkpoint.all_in(folder))
        size = run.training.batch_size
        with self.meter.scoring(folder, [*evaluators, *choosers], size):
            if chooses:
                readout.tuning.choose_best(folder)
                params = params_of(Checkpoint.find(folder), run.learner, run.rows)
            answers, *held_out = (one.predict(params, run.vocabulary, size) for one in evaluators)

        def record() -> str:
            answers.write(folder / "predictions.jsonl")
            scores = _scores(readout.evaluator, answers)
            for metric, value in evaluators[1].values(held_out[0]).items() if held_out else ():
                scores.get(metric, {})["held_out"] = value
            for columns in scores.values():
                columns["caveats"] = caveats.to_json(self.builder.caveats(job.spec))
            collapsed = has_collapsed(answers.targets, answers.predictions)
            self.folder.write_scores(job.output, "collapsed" if collapsed else "ok", scores)
            (folder / checkpoints.FOLDER_NAME).rmtree(missing_ok=True)
            line = next(f"{metric} {score['value']:.1f}" for metric, score in scores.items())
            return line + ", collapsed to one answer" * collapsed

        return hosts.on_first(record)

    def _pick_rates(self, job: PickRatesJob) -> str:
        def primary_score(name: str) -> float:
            by_metric = (self.folder.scores(name) or {})["scores"]
            return next((score["value"] for score in by_metric.values()), math.nan)

        result = pick_rates((trial, primary_score(name)) for trial, name in job.trials)
        self.folder.write_sweep_result(job.output, result)
        return ", ".join(f"{choice.rate:g} for {what}" for what, _, choice in result.choices())

    def _mark_diverged(self, readouts: Iterable[str]) -> None:
        def write() -> None:
            for name in readouts:
                if not self.folder.scores(name):
                    self.folder.write_scores(name, "diverged", {})

        hosts.on_first(write)

    def _train(
        self,
        title: str,
        run: Run,
        folder: epath.Path,
        gin_text: str | None = None,
        save_last: bool = True,
    ) -> Params:
        with self.progress.following(title, run) as show, self.meter.training(run, folder) as count:

            def on_step(progress: trainer.Progress) -> None:
                count(progress)
                show(progress)

            return trainer.train(
                run, folder, gin_text=gin_text, on_step=on_step, save_last=save_last
            )


def _scores(evaluator: Evaluator, answers: Answers) -> dict[str, dict[str, Any]]:
    inputs, metrics = evaluator.metric_inputs(answers), evaluator.metrics
    return {name: resamples.scored(metrics[name], *inputs) for name in evaluator.values(answers)}

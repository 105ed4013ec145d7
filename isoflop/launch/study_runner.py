"""A plan as jobs, and what each of them does."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
from etils import epath

from isoflop.errors import DivergedError
from isoflop.evaluation.verdicts import flops_text
from isoflop.launch import jobs
from isoflop.launch.job_graph import Job, JobGraph
from isoflop.launch.progress import ProgressBars
from isoflop.launch.study_folder import StudyFolder
from isoflop.launch.study_plan import Cell, Plan, Readout
from isoflop.objectives.learner import Params
from isoflop.training import checkpoints, hosts, stopping, trainer
from isoflop.training.checkpoints import Checkpoint
from isoflop.training.run import Run


class StudyRunner:
    """Every host runs each job, so whatever a job writes goes through `hosts.on_first`."""

    def __init__(self, plan: Plan, folder: StudyFolder) -> None:
        self._plan, self.folder, self._bars = plan, folder, ProgressBars()
        # Baselines first, as they try every task at no cost; then the longest, for even workers.
        cells = sorted(plan.cells, key=lambda cell: (cell.budget > 0, -cell.budget, cell.seed))
        self.graph = JobGraph(folder.path, (job for cell in cells for job in self._jobs(cell)))

    def run(self) -> None:
        """Runs every unfinished job in this process."""
        # Programs that span devices must start in one order, and threads that share a GPU stall.
        one_cpu = jax.device_count() == 1 and jax.default_backend() == "cpu"
        at_once = self._plan.study.parallel_jobs if one_cpu else 1
        with self._bars, stopping.deferred():
            self._bars.expect(int(sum(job.flops for job in self.graph.unfinished())))
            self.graph.run(self.graph.attempt, at_once, self.write_results)

    def write_results(self) -> None:
        self.folder.write_results()

    def _jobs(self, cell: Cell) -> Iterator[Job]:
        size = f"at {flops_text(cell.budget)}" if cell.budget else f"({cell.model})"
        title, folder = f"{cell.arm} {size}, seed {cell.seed}", self.folder
        if cell.run:
            yield Job(
                cell.key,
                title,
                run=functools.partial(self._pretrain, cell, cell.run, title),
                finished=lambda: not folder.unscored(cell) or bool(folder.pretrained(cell)),
                flops=cell.flops,
            )
        for readout in cell.readouts:
            seed = readout.run.training.seed
            name = f"{title}, {readout.task}" + f" with seed {seed}" * bool(seed)
            yield Job(
                readout.key,
                name,
                run=functools.partial(self._read_out, cell, readout, name),
                finished=functools.partial(folder.is_scored, cell, readout),
                needs=(cell.key,) if cell.run else (),
                flops=readout.run.total_flops,
            )

    def _pretrain(self, cell: Cell, run: Run, title: str) -> str:
        def record_divergence() -> None:
            for readout in self.folder.unscored(cell):
                self.folder.record_scores(cell, readout, "diverged", {})

        try:
            self._train(title, run, self.folder.pretraining(cell), cell.gin_text)
        except DivergedError as error:
            hosts.on_first(record_divergence)
            return f"diverged. {error}"
        return f"{run.steps:,} steps"

    def _read_out(self, cell: Cell, readout: Readout, title: str) -> str:
        run = dataclasses.replace(readout.run, start=self.folder.pretrained(cell))
        folder, chooses = self.folder.readout(cell, readout), bool(readout.tuning.choosers)
        try:
            params = self._train(title, run, folder, save_last=chooses)
        except DivergedError:
            hosts.on_first(lambda: self.folder.record_scores(cell, readout, "diverged", {}))
            return "diverged"
        if chooses:
            readout.tuning.choose_best(folder)
            params = jobs.params_of(Checkpoint.find(folder), run.learner, run.rows)
        answers = readout.exam.sit(params, run.vocabulary, run.training.batch_size)

        def record() -> str:
            answers.write(folder / "predictions.jsonl")
            values, errors = readout.exam.values(answers), readout.exam.standard_errors(answers)
            scores = {m: {"value": values[m], "example_error": errors[m]} for m in values}
            self.folder.record_scores(cell, readout, "ok", scores)
            (folder / checkpoints.FOLDER_NAME).rmtree(missing_ok=True)
            return "{} {:.1f}".format(*next(iter(values.items())))

        return hosts.on_first(record)

    def _train(
        self,
        title: str,
        run: Run,
        folder: epath.Path,
        gin_text: str | None = None,
        save_last: bool = True,
    ) -> Params:
        with self._bars.following(title, run) as show:
            return trainer.train(run, folder, gin_text=gin_text, on_step=show, save_last=save_last)

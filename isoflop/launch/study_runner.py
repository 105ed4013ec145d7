"""Runs the jobs of a plan that are not finished."""

import concurrent.futures
import dataclasses
import logging
import threading

import jax
from etils import epath

from isoflop.errors import DivergedError
from isoflop.evaluation.verdicts import flops_text
from isoflop.launch import jobs
from isoflop.launch.progress import ProgressBars
from isoflop.launch.study_folder import StudyFolder
from isoflop.launch.study_plan import Cell, Plan, Readout
from isoflop.objectives.learner import Params
from isoflop.training import checkpoints, sharding, trainer
from isoflop.training.checkpoints import Checkpoint
from isoflop.training.run import Run

logger = logging.getLogger(__name__)


def unfinished(plan: Plan, folder: StudyFolder) -> list[Cell]:
    """Baselines first, as they try every task at no cost; then the longest, for even workers."""
    distinct = {cell.key: cell for cell in plan.cells if folder.unscored(cell)}
    return sorted(distinct.values(), key=lambda c: (c.budget > 0, -c.budget, c.seed))


class StudyRunner:
    def __init__(self, plan: Plan, folder: StudyFolder, bars: ProgressBars) -> None:
        self._plan, self._folder, self._bars = plan, folder, bars
        self._stopping = threading.Event()

    def run(self) -> None:
        cells = unfinished(self._plan, self._folder)
        self._bars.expect(sum(map(self._flops_left, cells)))
        # Programs that span devices must start in one order, and threads that share a GPU stall.
        one_cpu = sharding.mesh().size == 1 and jax.default_backend() == "cpu"
        workers = self._plan.study.parallel_jobs if one_cpu else 1
        pool = concurrent.futures.ThreadPoolExecutor(workers)
        try:
            started = [pool.submit(self._run_cell, cell) for cell in cells]
            for count, job in enumerate(concurrent.futures.as_completed(started), start=1):
                logger.info("[%d/%d] %s", count, len(started), job.result())
                self._folder.write_results()
        finally:
            self._stopping.set()
            pool.shutdown(cancel_futures=True)

    def _flops_left(self, cell: Cell) -> int:
        pretraining = 0 if self._folder.pretrained(cell) else int(cell.flops)
        return pretraining + sum(readout.run.total_flops for readout in self._folder.unscored(cell))

    def _run_cell(self, cell: Cell) -> str:
        """Returns a line that says how it went."""
        size = f"at {flops_text(cell.budget)}" if cell.budget else f"({cell.model})"
        title = f"{cell.arm} {size}, seed {cell.seed}"
        readouts = self._folder.unscored(cell)
        try:
            if cell.run and not self._folder.pretrained(cell):
                self._train(title, cell.run, self._folder.pretraining(cell), cell.gin_text)
        except DivergedError as error:
            for readout in readouts:
                self._folder.record_scores(cell, readout, "diverged", {})
            return f"{title}: diverged. {error}"
        pretrained = self._folder.pretrained(cell)
        return f"{title}: " + ", ".join(
            self._read_out(cell, r, pretrained, title) for r in readouts
        )

    def _read_out(
        self, cell: Cell, readout: Readout, pretrained: Checkpoint | None, title: str
    ) -> str:
        run = dataclasses.replace(readout.run, start=pretrained)
        folder, chooses = self._folder.readout(cell, readout), bool(readout.tuning.choosers)
        try:
            params = self._train(f"{title}: {readout.task}", run, folder, save_last=chooses)
        except DivergedError:
            self._folder.record_scores(cell, readout, "diverged", {})
            return f"{readout.task} diverged"
        if chooses:
            readout.tuning.choose_best(folder)
            params = jobs.params_of(Checkpoint.find(folder), run.learner, run.rows)
        answers = readout.exam.sit(params, run.vocabulary, run.training.batch_size)
        answers.write(folder / "predictions.jsonl")
        values, errors = readout.exam.values(answers), readout.exam.standard_errors(answers)
        scores = {name: {"value": values[name], "example_error": errors[name]} for name in values}
        self._folder.record_scores(cell, readout, "ok", scores)
        (folder / checkpoints.FOLDER_NAME).rmtree(missing_ok=True)
        return f"{readout.task} {next(iter(values.values())):.1f}"

    def _train(
        self,
        title: str,
        run: Run,
        folder: epath.Path,
        gin_text: str | None = None,
        save_last: bool = True,
    ) -> Params:
        with self._bars.following(title, run) as show:

            def on_step(progress: trainer.Progress) -> None:
                if self._stopping.is_set():
                    raise concurrent.futures.CancelledError
                show(progress)

            return trainer.train(
                run, folder, gin_text=gin_text, on_step=on_step, save_last=save_last
            )

"""A plan as jobs, and what each of them does."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from etils import epath

from isoflop import settings, storage
from isoflop.analysis.statistics import resamples
from isoflop.errors import DivergedError
from isoflop.evaluation.evaluator import Evaluator
from isoflop.evaluation.scoring import Answers
from isoflop.objectives.learner import Params
from isoflop.study import results, trunk
from isoflop.study.cells import Cell, Readout
from isoflop.study.cost import Meter
from isoflop.study.folder import StudyFolder, last_checkpoint
from isoflop.study.job_graph import Job, JobGraph
from isoflop.study.plan import Plan
from isoflop.study.sweep import Sweep
from isoflop.training import trainer
from isoflop.training.checkpointing import checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import hosts, stopping
from isoflop.training.run import Run
from isoflop.workflows import jobs
from isoflop.workflows.progress import ProgressCallback, ProgressTracker

# Not counted, or added arms and seeds would change how a read-out rounds.
_READOUTS_ALIKE = 10
_SHARE_FOR_UPDATES = 0.05  # Of a study's time.


class StudyRunner:
    """Every host runs each job, so whatever a job writes goes through `hosts.on_first`.

    A job is laid out for a cell of the plan, and looks up that cell's learning rates when it runs.
    """

    def __init__(self, plan: Plan, folder: StudyFolder) -> None:
        self._plan, self.folder, self._bars, self._meter = plan, folder, ProgressTracker(), Meter()
        self._next_update = -math.inf
        # Baselines first, as they try every task at no cost; then the longest, for even workers.
        chains = sorted(plan.chains, key=lambda c: (c[0].budget > 0, -c[-1].budget, c[0].seed))
        searching = (job for search in plan.searches.values() for job in self._search_jobs(search))
        main = (job for chain in chains for job in self._chain_jobs(chain))
        self.graph = JobGraph(folder.path, (*searching, *main))

    def run(self, progress: ProgressCallback | None = None) -> None:
        """Runs every unfinished job in this process."""
        # Programs that span devices must start in one order, and threads that share a GPU stall.
        one_cpu = jax.device_count() == 1 and jax.default_backend() == "cpu"
        at_once = self._plan.study.parallel_jobs if one_cpu else 1
        self.share_device_among(at_once)
        self._bars = ProgressTracker(progress)
        with stopping.deferred():
            self._bars.expect(self._flops_left())
            self.graph.run(self.graph.attempt, at_once, self._update_results)

    def hand_out(
        self,
        attempt: Callable[[Job], str],
        at_once: int,
        halt: Callable[[], None],
        progress: ProgressCallback | None = None,
    ) -> None:
        """Has other processes run every unfinished job."""

        def credited(job: Job) -> str:
            how = attempt(job)
            self._bars.advance(job.flops)
            return how

        self._bars = ProgressTracker(progress)
        self._bars.expect(self._flops_left())
        self.graph.run(credited, at_once, self._update_results, halt)

    def share_device_among(self, jobs_at_once: int) -> None:
        self._meter = Meter(jobs_at_once)

    def write_results(self) -> None:
        results.write(self.folder)

    def _update_results(self) -> None:
        """After every job, but less often in a bucket, where reading each job's folder is slow."""
        if (started := time.monotonic()) >= self._next_update:
            self.write_results()
            if storage.is_remote(self.folder.path):
                self._next_update = started + (time.monotonic() - started) / _SHARE_FOR_UPDATES

    def _flops_left(self) -> float:
        return sum(job.flops for job in self.graph.unfinished())

    def _search_jobs(self, search: Sweep) -> Iterator[Job]:
        for trial in search.trials:
            run = trial.run
            rate = f", rate {run.training.schedule.peak:g}" if run and search.rates else ""
            yield from self._cell_jobs(trial, f"search: {trial.title}{rate}", (), trial.flops)
        yield Job(
            search.key,
            f"learning rates of {search.title}",
            run=lambda: hosts.on_first(lambda: self._choose(search)),
            finished=lambda: self.folder.outcome(search) is not None,
            needs=tuple(readout.key for trial in search.trials for readout in trial.readouts),
        )

    def _chain_jobs(self, chain: list[Cell]) -> Iterator[Job]:
        search = self._plan.search_for(chain[0])
        needs: tuple[str, ...] = (search.key,) if search else ()
        for place, (trunk_flops, own_flops) in enumerate(trunk.new_flops(chain)):
            cell = chain[place]
            if stem := cell.stem:
                yield Job(
                    key := self._key(cell, stem.config_key),
                    f"trunk of {cell.title}",
                    run=functools.partial(self._grow, chain, place),
                    finished=functools.partial(self._is_grown, chain, place),
                    needs=needs,
                    flops=trunk_flops,
                )
                needs = (key,)
            yield from self._cell_jobs(cell, cell.title, needs, own_flops, grafted=bool(stem))

    def _cell_jobs(
        self, cell: Cell, title: str, needs: tuple[str, ...], flops: float, grafted: bool = False
    ) -> Iterator[Job]:
        if cell.run:
            yield Job(
                key := self._key(cell, cell.key),
                title,
                run=functools.partial(self._pretrain, cell, title, grafted),
                finished=lambda: not self.folder.left(cell)[0],
                needs=needs,
                flops=flops,
            )
            needs = (key,)
        for number, readout in enumerate(cell.readouts):
            name = f"{title}, {readout.task}{_told_apart(readout, cell.readouts)}"
            yield Job(
                self._key(cell, readout.key),
                name,
                run=functools.partial(self._read_out, cell, number, name),
                finished=functools.partial(self._is_scored, cell, number),
                needs=needs,
                flops=readout.run.total_flops,
            )

    def _key(self, cell: Cell, key: str) -> str:
        search = self._plan.search_for(cell)
        return settings.fingerprint([search.key, key]) if search else key

    def _settled(self, planned: Cell) -> Cell:
        cell = self.folder.settled(planned)
        assert cell, "A job waits for its search."
        return cell

    def _is_scored(self, planned: Cell, number: int) -> bool:
        cell = self.folder.settled(planned)
        return bool(cell and self.folder.scores(cell, cell.readouts[number]))

    def _is_grown(self, chain: Sequence[Cell], place: int) -> bool:
        """Or no longer needed, so that a finished study's trunks can be deleted."""
        cell = self.folder.settled(chain[place])
        needed = any(self.folder.left(later)[0] for later in chain[place:])
        return not needed or bool(cell and self._fork(cell))

    def _fork(self, cell: Cell) -> Checkpoint | None:
        stem = cell.stem
        return last_checkpoint(stem, self.folder.trunk(cell, stem)) if stem else None

    def _choose(self, search: Sweep) -> str:
        def score(trial: Cell, readout: Readout) -> float:
            finished = self.folder.scores(trial, readout) or {}
            return next((its["value"] for its in finished["scores"].values()), math.nan)

        outcome = search.outcome(score)
        self.folder.record_outcome(search, outcome)
        return ", ".join(f"{choice.rate:g} for {what}" for what, _, choice in outcome.choices())

    def _grow(self, chain: Sequence[Cell], place: int) -> str:
        cells = list(map(self._settled, chain))
        cell, stem = cells[place], cells[place].stem
        assert stem
        folder = self.folder.trunk(cell, stem)
        if place:
            self._graft(cells[place - 1], stem, folder)
        return self._pretrained(f"trunk of {cell.title}", stem, folder, cells[place:])

    def _pretrain(self, planned: Cell, title: str, grafted: bool) -> str:
        cell = self._settled(planned)
        assert cell.run
        folder = self.folder.pretraining(cell)
        if grafted:
            self._graft(cell, cell.run, folder)
        return self._pretrained(title, cell.run, folder, [cell], cell.gin_text)

    def _graft(self, onto: Cell, run: Run, folder: epath.Path) -> None:
        if fork := self._fork(onto):
            trunk.graft(fork, run, folder)

    def _pretrained(
        self,
        title: str,
        run: Run,
        folder: epath.Path,
        heirs: Sequence[Cell],
        gin_text: str | None = None,
    ) -> str:
        """If the run diverges, so do its `heirs`."""

        def record_divergence() -> None:
            for cell in heirs:
                for readout in self.folder.unscored(cell):
                    self.folder.record_scores(cell, readout, "diverged", {})

        try:
            self._train(title, run, folder, gin_text)
        except DivergedError as error:
            hosts.on_first(record_divergence)
            return f"diverged. {error}"
        return f"{run.steps:,} steps"

    def _read_out(self, planned: Cell, number: int, title: str) -> str:
        cell = self._settled(planned)
        readout = cell.readouts[number]
        start = self.folder.pretrained(cell)
        run = dataclasses.replace(readout.run, start=start, alike=_READOUTS_ALIKE)
        folder, chooses = self.folder.readout(cell, readout), bool(readout.tuning.choosers)
        try:
            params = self._train(title, run, folder, save_last=chooses)
        except DivergedError:
            hosts.on_first(lambda: self.folder.record_scores(cell, readout, "diverged", {}))
            return "diverged"

        exams, size = list(filter(None, (readout.exam, readout.held_out))), run.training.batch_size
        choosers = [*readout.tuning.choosers.values()] * len(Checkpoint.all_in(folder))
        with self._meter.scoring(folder, [*exams, *choosers], size):
            if chooses:
                readout.tuning.choose_best(folder)
                params = jobs.params_of(Checkpoint.find(folder), run.learner, run.rows)
            answers, *held_out = (exam.predict(params, run.vocabulary, size) for exam in exams)

        def record() -> str:
            answers.write(folder / "predictions.jsonl")
            scores = _scores(readout.exam, answers)
            for metric, value in exams[1].values(held_out[0]).items() if held_out else ():
                scores.get(metric, {})["held_out"] = value
            self.folder.record_scores(cell, readout, "ok", scores)
            (folder / checkpoints.FOLDER_NAME).rmtree(missing_ok=True)
            return next(f"{metric} {its['value']:.1f}" for metric, its in scores.items())

        return hosts.on_first(record)

    def _train(
        self,
        title: str,
        run: Run,
        folder: epath.Path,
        gin_text: str | None = None,
        save_last: bool = True,
    ) -> Params:
        with self._bars.following(title, run) as show, self._meter.training(run, folder) as count:

            def on_step(progress: trainer.Progress) -> None:
                count(progress)
                show(progress)

            return trainer.train(
                run, folder, gin_text=gin_text, on_step=on_step, save_last=save_last
            )


def _told_apart(readout: Readout, others: Sequence[Readout]) -> str:
    def traits(one: Readout) -> tuple[str, ...]:
        training = one.run.training
        return (
            f" by {one.protocol}",
            f" at {training.schedule.peak:g}",
            f" with seed {training.seed}",
        )

    columns = zip(traits(readout), *map(traits, others), strict=True)
    return "".join(own for own, *all_ in columns if len(set(all_)) > 1)


def _scores(exam: Evaluator, answers: Answers) -> dict[str, dict[str, Any]]:
    marked = exam.metric_inputs(answers)
    return {name: resamples.scored(exam.metrics[name], *marked) for name in exam.values(answers)}

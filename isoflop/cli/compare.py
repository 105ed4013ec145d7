"""isoflop compare"""

import os
import queue
import sys
import threading

import jax

from isoflop.analysis.terms import flops_text
from isoflop.cli import report, terminal
from isoflop.cli.progress import ProgressBars
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import FailedError
from isoflop.study import results
from isoflop.study.cells import Cell
from isoflop.study.folder import StudyFolder
from isoflop.study.job_graph import JobGraph
from isoflop.study.plan import Plan, plan_study
from isoflop.study.runner import StudyRunner
from isoflop.training.distributed import hosts, stopping


@stopping.on_sigterm()
def run(
    flags: GinFlags, dry_run: bool, job: str | None, worker: int | None, report_only: bool
) -> None:
    """`worker` makes this a launcher's worker, and says how many of those share its device."""
    if report_only:
        jax.config.update("jax_platforms", "cpu")  # A cluster gives this job no accelerator.
    plan = plan_study(flags, dry_run)
    study = planned(plan, quietly=bool(job or worker or report_only))
    if dry_run:
        return
    if job or worker or (not report_only and study.graph.unfinished()):
        hosts.on_first(study.folder.require_same_dtype)
    if job:
        _run_one(study.graph, job)
    elif worker:
        study.share_device_among(worker)
        _serve(study.graph)
    else:
        if not report_only:
            _check_devices(plan)
        with hosts.sole_writer(study.folder.path):
            hosts.on_first(study.write_results)
            if not report_only:
                with ProgressBars() as bars:
                    study.run(bars)
            conclude(study)


def planned(plan: Plan, quietly: bool = False) -> StudyRunner:
    folder = StudyFolder(plan)
    if not quietly:
        _print_plan(plan, folder)
    return StudyRunner(plan, folder)


def conclude(study: StudyRunner) -> None:
    """Reports on what there is, and then on what is missing."""

    def report_if_any() -> None:
        if len(results.write(study.folder)):
            report.run(str(study.folder.path))

    hosts.on_first(report_if_any)
    study.graph.require_finished()


def answer(key: str) -> str:
    """What a worker writes before its line on a job."""
    return f"Job {key}: "


def _check_devices(plan: Plan) -> None:
    """This is no part of planning, which a launcher does on other devices than the jobs'."""
    for cell in plan.cells:
        for run in filter(None, (cell.run, *(readout.run for readout in cell.readouts))):
            run.placement()


def _run_one(graph: JobGraph, key: str) -> None:
    line = f"{graph[key].title}: {graph.attempt(graph[key])}"
    if not hosts.on_first(graph[key].finished):
        raise FailedError(line)
    terminal.say(line)


def _serve(graph: JobGraph) -> None:
    """Runs the jobs whose keys come on standard input. When that ends, it saves and stops."""
    keys: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        with open(os.dup(sys.stdin.fileno())) as lines:  # Python would wait for stdin's own lock.
            for line in lines:
                keys.put(line.strip())
        stopping.request()
        keys.put("")

    threading.Thread(target=listen, daemon=True).start()
    while key := keys.get():
        print(answer(key) + graph.attempt(graph[key]), flush=True)


def _print_plan(plan: Plan, folder: StudyFolder) -> None:
    study = plan.study
    terminal.print_table(
        f"Plan: seeds {', '.join(map(str, study.seeds))}; {study.readout.method} on "
        f"{', '.join(study.tasks)}",
        ("arm", "model", "budget", "FLOPs", "steps", "epochs"),
        [_row(cell) for cell in plan.cells if cell.seed == study.seeds[0] or not cell.run],
    )
    terminal.say()
    for note in plan.notes:
        terminal.say(note)

    flops = {what: amount for what, amount in plan.flops().items() if amount}
    parts = ", ".join(f"{flops_text(amount)} to {what}" for what, amount in flops.items())
    terminal.say(f"Total: {flops_text(sum(flops.values()))} FLOPs ({parts}).")
    cells = [*plan.trials, *plan.cells]
    pretraining, readouts = map(sum, zip(*map(folder.left, cells), strict=True))
    terminal.say(
        f"To run: {pretraining} of {sum(cell.run is not None for cell in cells)} pretraining jobs "
        f"and {readouts} of {sum(len(cell.readouts) for cell in cells)} read-outs, in "
        f"{folder.path}.\n"
    )


def _row(cell: Cell) -> tuple[str, ...]:
    length = (f"{cell.run.steps:,}", f"{cell.run.epochs:.3f}") if cell.run else ("published", "")
    return cell.arm, cell.model, flops_text(cell.budget), flops_text(cell.flops), *length

"""isoflop compare"""

import functools
import sys

import jax

from isoflop.cli import report, terminal
from isoflop.cli.progress import ProgressBars
from isoflop.config.gin_flags import GinFlags
from isoflop.config.study import resolve_study
from isoflop.study.plan import PlanSummary, plan_study
from isoflop.study.runner import StudyOutcome, report_on_study, run_study
from isoflop.study.worker import run_job, serve
from isoflop.training.distributed import stopping


@stopping.on_sigterm()
def run(
    flags: GinFlags, dry_run: bool, job: str | None, worker: int | None, report_only: bool
) -> None:
    """`worker` makes this a launcher's worker, and says how many of those share its device."""
    if report_only:
        jax.config.update("jax_platforms", "cpu")  # A cluster gives this job no accelerator.
    study = resolve_study(flags)
    design, output = study.design, study.model_dir
    if dry_run:
        show_plan(plan_study(design, output, dry_run=True).summary())
    elif job:
        terminal.say(run_job(design, output, job))
    elif worker:
        serve(design, output, worker, sys.stdin, functools.partial(print, flush=True))
    elif report_only:
        show_outcome(report_on_study(plan_study(design, output)))
    else:
        plan = plan_study(design, output)
        show_plan(plan.summary())
        with ProgressBars() as bars:
            outcome = run_study(plan, bars)
        show_outcome(outcome)


def show_plan(plan: PlanSummary) -> None:
    terminal.print_table(plan.table.title, plan.table.columns, plan.table.rows)
    terminal.say(f"\n{plan.text}\n")


def show_outcome(outcome: StudyOutcome) -> None:
    if outcome.report:
        report.show(outcome.report)
    outcome.require_finished()

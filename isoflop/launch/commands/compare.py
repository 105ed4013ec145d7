"""isoflop compare"""

from isoflop import storage
from isoflop.evaluation.verdicts import flops_text
from isoflop.launch import study_runner, terminal
from isoflop.launch.commands import report
from isoflop.launch.gin_flags import GinFlags
from isoflop.launch.progress import ProgressBars
from isoflop.launch.study_folder import StudyFolder
from isoflop.launch.study_plan import Cell, Plan, plan_study


def run(flags: GinFlags, dry_run: bool) -> None:
    plan = plan_study(flags)
    folder = StudyFolder(plan)
    _print_plan(plan, folder)
    if dry_run:
        return
    with storage.sole_writer(folder.path):
        folder.write_results()
        with ProgressBars() as bars:
            study_runner.StudyRunner(plan, folder, bars).run()
        report.run(str(folder.path))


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

    distinct = {cell.key: cell for cell in plan.cells}.values()
    pretraining = sum(cell.flops for cell in distinct if cell.run)
    readouts = [readout for cell in distinct for readout in cell.readouts]
    learning_tasks = sum(readout.run.total_flops for readout in readouts)
    terminal.say(
        f"Total: {flops_text(pretraining + learning_tasks)} FLOPs ({flops_text(pretraining)} to "
        f"pretrain, {flops_text(learning_tasks)} to {study.readout.method})."
    )
    left = study_runner.unfinished(plan, folder)
    terminal.say(
        f"To run: {sum(not folder.pretrained(cell) for cell in left)} of "
        f"{sum(cell.run is not None for cell in distinct)} "
        f"pretraining jobs and {sum(len(folder.unscored(cell)) for cell in left)} of "
        f"{len(readouts)} read-outs, in {folder.path}.\n"
    )


def _row(cell: Cell) -> tuple[str, ...]:
    length = (f"{cell.run.steps:,}", f"{cell.run.epochs:.3f}") if cell.run else ("published", "")
    return cell.arm, cell.model, flops_text(cell.budget), flops_text(cell.flops), *length

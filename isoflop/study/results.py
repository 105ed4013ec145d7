"""Gathers what a study's jobs left in its folder into its results, its ledger and its notes."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
from etils import epath

from isoflop.analysis import results
from isoflop.analysis.ledger import Entry, Ledger, Stage
from isoflop.analysis.notes import StudyNotes
from isoflop.study import cost
from isoflop.study.cells import Cell
from isoflop.study.folder import StudyFolder

_COLUMNS = [*results.REQUIRED, *results.OPTIONAL, "resamples"]


def write(folder: StudyFolder) -> pd.DataFrame:
    """results.csv gets the finished jobs of the current plan, and no others."""
    cells = folder.plan.cells
    arms = list(dict.fromkeys(readout.arm for cell in cells for readout in cell.readouts))
    rows = [row for cell in cells for row in _rows(folder, cell)]
    rows.sort(key=lambda row: (arms.index(row["arm"]), row["budget"]))
    dtypes = folder.auto_dtypes()
    table = pd.DataFrame(rows, columns=_COLUMNS).assign(auto_dtype=" and ".join(dtypes))
    _notes(folder, dtypes).write(folder.path)
    _ledger(folder).write(folder.path)
    results.write_results(folder.path, table)
    return table


def _rows(folder: StudyFolder, planned: Cell) -> Iterator[dict[str, Any]]:
    if (cell := folder.settled(planned)) is None:
        return
    plan = folder.plan
    shared = {
        "budget": cell.budget,
        "pretrain_flops": float(cell.flops),
        "pretrain_seed": cell.seed,
        "model": cell.model,
        "convention": "executed" if cell.run else results.PUBLISHED,
        "over_finetune_seeds": plan.study.over_finetune_seeds,
        "pretrain_run": _name(folder.pretraining(cell)) if cell.run else "",
        "arm_key": cell.family,
        **{f"{variable}_key": key for variable, key in plan.keys.items()},
        **cell.costs,
    }
    for readout in cell.readouts:
        if finished := folder.scores(cell, readout):
            diverged = {metric: {"value": math.nan} for metric in readout.exam.metrics}
            for metric, scores in (finished["scores"] or diverged).items():
                yield results.OPTIONAL | shared | scores | {
                    "arm": readout.arm,
                    "finetune_seed": readout.run.training.seed,
                    "task": readout.task,
                    "metric": metric,
                    "examples": readout.exam.examples,
                    "protocol": readout.protocol,
                    "status": finished["status"],
                    "partial": readout.exam.partial,
                    "finetune_run": _name(folder.readout(cell, readout)),
                }  # fmt: skip


def _notes(folder: StudyFolder, auto_dtypes: list[str]) -> StudyNotes:
    plan = folder.plan
    notes, warnings = list(plan.notes), []
    if left := sum(folder.left(cell)[1] for cell in plan.cells):
        planned = sum(len(cell.readouts) for cell in plan.cells)
        warnings.append(
            f"This study is unfinished: {left} of {planned} read-outs are still to run."
        )
    if len(auto_dtypes) > 1:  # They began at the same moment, or under version 0.1.0.
        warnings.append(
            "Some of this study's jobs ran in float32 on a CPU, and others in bfloat16 on an "
            "accelerator. Each job's run.json names its devices."
        )
    for search in plan.searches.values():
        outcome, edges = folder.outcome(search), dict[str, list[str]]()
        for what, macro, choice in outcome.choices() if outcome else ():
            notes.append(f"The learning rate of {search.title} for {what} is {choice}.")
            if choice.is_at_edge:
                edges.setdefault(macro, []).append(f"{choice.rate:g} for {what}")
        warnings += [
            f"The best rate of {search.title} is at the edge of {macro} ({', '.join(its)}), so it "
            "may be held back. Widen the grid."
            for macro, its in edges.items()
        ]
    return StudyNotes(notes, warnings)


def _ledger(folder: StudyFolder) -> Ledger:
    plan = folder.plan
    spent = {job: cost.read(job) for job in folder.jobs()}
    stages: dict[epath.Path, Stage] = {}
    history = {}
    for trial in plan.trials:
        jobs = folder.pretraining(trial), *(folder.readout(trial, r) for r in trial.readouts)
        stages |= dict.fromkeys(jobs, "search")
    for chain in plan.chains:
        trunk: list[epath.Path] = []
        for cell in filter(None, map(folder.settled, chain)):
            trunk += [folder.trunk(cell, cell.stem)] if cell.stem else []
            past = [*trunk, folder.pretraining(cell)]
            stages |= dict.fromkeys(past, "pretraining")
            stages |= {folder.readout(cell, readout): "fine-tuning" for readout in cell.readouts}
            # By its speed, since a trunk's pieces can overlap and a killed run repeats steps.
            timed = [its for job in past for its in spent.get(job, {}).values()]
            if steady := sum(its.steady_flops for its in timed):
                hours = sum(its.steady_device_hours for its in timed)
                history[_name(past[-1])] = hours * cell.flops / steady

    entries = []
    for job, activities in spent.items():
        for activity, its in activities.items():
            stage = stages.get(job, "earlier configs")
            stage = "scoring" if (stage, activity) == ("fine-tuning", "scoring") else stage
            entries.append(Entry(_name(job), stage, its.flops, its.device_hours, its.device))
    return Ledger(entries, history, plan.study.watts)


def _name(job: epath.Path) -> str:
    return f"{job.parent.name}/{job.name}"

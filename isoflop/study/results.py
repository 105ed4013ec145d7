"""Gathers what a study's jobs left in its folder into its results, its ledger and its notes."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
from etils import epath

from isoflop import caveats, storage
from isoflop.analysis import forgetting, results
from isoflop.analysis.ledger import Entry, Ledger, Stage
from isoflop.analysis.notes import AT_EDGE, UNFINISHED, StudyNotes
from isoflop.analysis.terms import listed
from isoflop.errors import UserError
from isoflop.evaluation.evaluator import Evaluator
from isoflop.study import methods
from isoflop.study.folder import arm_key_with_code
from isoflop.study.grid import GridPoint, Measurement, Readout, along_trunks, stages_of
from isoflop.study.jobs import cost, working_time
from isoflop.study.jobs.job import run_folders
from isoflop.study.measures import Measure
from isoflop.study.notes import inherited_flops
from isoflop.study.plan import Plan
from isoflop.study.unshared import Unshared
from isoflop.training.cost import conventions

_COLUMNS = [*results.REQUIRED, *results.OPTIONAL, "resamples", "paradigms"]
_KEPT = caveats.Caveat(
    "kept_pretraining", "Other code of isoflop than today's did the pretraining."
)
_START = caveats.Caveat(
    "starting_model", "It is the trained model that the arms start from, and not fresh weights."
)


def write_results(plan: Plan, place: epath.Path) -> pd.DataFrame:
    """Writes the results of the plan's finished read-outs into `place`, and returns them."""
    folder, points = plan.folder, plan.points()
    arms = list(dict.fromkeys(r.arm for point in plan.outline for r in point.readouts))
    unshared = Unshared(plan.outline, plan.design.variables)
    rows = [row for point in points for row in _rows(plan, point, unshared)]
    rows.sort(key=lambda row: (arms.index(row["arm"]), row["budget"]))
    dtypes = folder.auto_dtypes(run_folders(plan.graph()))
    table = pd.DataFrame(rows, columns=_COLUMNS).assign(auto_dtype=" and ".join(dtypes))
    _notes(plan, dtypes, table).write(place)
    _ledger(plan).write(place)
    results.write_results(place, table)
    if losses := [row for point in points for row in _domain_rows(plan, point)]:
        text = results.as_csv(pd.DataFrame(losses, columns=forgetting.COLUMNS))
        storage.write_atomically(place / forgetting.LOSSES_NAME, text)
    return table


def _domain_rows(plan: Plan, point: GridPoint) -> Iterator[tuple[Any, ...]]:
    """Yields each stage's loss on each domain, once all of them are measured."""
    if not point.stages or plan.unscored(point.stages):
        return
    folder, flops = plan.folder, 0.0
    whose = point.arm, point.series.model, point.spec.budget, point.spec.seed
    for number, stage in enumerate(point.stages):
        losses = [one for one in stage.readouts if isinstance(one, Measurement)]
        trained_on = losses[number - 1].spec.domain if number else ""
        flops += stage.flops
        for loss in losses:
            saved = folder.scores(folder.readout(stage, loss)) or {}
            for metric in loss.built.metrics:
                value = saved["scores"].get(metric, {}).get("value", math.nan)
                figure = loss.spec.domain, metric, value
                yield *whose, number, trained_on, flops, *figure, folder.pretraining(point)


def _rows(plan: Plan, point: GridPoint, unshared: Unshared) -> Iterator[dict[str, Any]]:
    folder = plan.folder
    shared = {
        "resamples": "",
        "paradigms": "",
        "budget": point.spec.budget,
        "pretrain_flops": float(point.flops),
        "pretrain_seed": point.spec.seed,
        "model": point.series.model,
        "convention": results.PUBLISHED if point.series.is_fixed_point else "executed",
        "over_finetune_seeds": plan.design.over_finetune_seeds,
        "pretrain_run": folder.pretraining(point) if point.run else "",
        "arm_key": arm_key_with_code(point),
        "protocol_version": results.PROTOCOL_VERSION,
        "held_out_loss": plan.held_out_loss(point),
        **{f"{variable}_key": key for variable, key in plan.variable_keys.items()},
        **_other_costs(point),
    }
    for readout in point.readouts:
        if finished := folder.scores(name := folder.readout(point, readout)):
            task, found = _about(plan, readout)
            found += *unshared.caveats(point, readout), *(_KEPT,) * folder.is_kept(point)
            found += *_of_rates(plan, point, readout), *(_START,) * point.series.is_start
            diverged = {metric: {"value": math.nan} for metric in task.metrics}
            is_measured = isinstance(readout, Measurement)
            for metric, scores in (finished["scores"] or diverged).items():
                own = caveats.from_cell(str(scores.get("caveats", ""))) if is_measured else ()
                yield results.OPTIONAL | shared | scores | {
                    "arm": readout.arm,
                    "finetune_seed": readout.spec.seed,
                    "task": readout.spec.task,
                    "metric": metric,
                    "examples": task.examples,
                    "protocol": readout.protocol,
                    **_outcome(finished["status"], scores["value"]),
                    "partial": task.partial,
                    **(task.columns(metric) if isinstance(task, Measure) else {}),
                    # As they are now: mending a file's broken rows need not change a job's key.
                    "caveats": caveats.to_cell(caveats.distinct(found, own)),
                    "finetune_run": name,
                }  # fmt: skip


def _about(
    plan: Plan, readout: Readout | Measurement
) -> tuple[Evaluator | Measure, tuple[caveats.Caveat, ...]]:
    """Returns what scores the read-out, and the caveats of its data and its pretraining."""
    if isinstance(readout, Readout):
        return readout.built.evaluator, plan.builder.caveats(readout.spec)
    return readout.built, plan.builder.measure_caveats(readout.spec)


def _of_rates(
    plan: Plan, point: GridPoint, readout: Readout | Measurement
) -> Iterator[caveats.Caveat]:
    for sweep, result in plan.sweep_results().items():
        yield from sweep.caveats(point.series)
        for what, _, choice in result.choices() if point.series in sweep.series else ():
            if choice.is_at_edge and what in ("pretraining", readout.name):
                text = f"The learning rate for {what} is at the edge of those tried."
                yield caveats.Caveat("rate_at_edge", text)


def _outcome(status: str, value: float) -> dict[str, Any]:
    """Returns a row's `status`. A metric can fail where the run and its other metrics did not."""
    if math.isfinite(value) or status == "diverged":
        return {"status": status}
    return {"status": "not_finite", "value": math.nan, "example_error": math.nan, "resamples": ""}


def _other_costs(point: GridPoint) -> dict[str, float]:
    """Returns the columns that measure an arm's pretraining otherwise than in executed FLOPs."""
    run, job = point.run, point.spec.settings
    if not (run and point.spec.budget) or isinstance(job, str):
        return {}
    parameters = run.cost.total_parameters
    tokens = [round(one.steps * one.cost.tokens) for one in point.runs]
    size, length = run.training.batch_size, job.feature_lengths["inputs"]
    try:
        electra = sum(
            one.steps * sum(conventions.electra(one.learner, size, length).values())
            for one in point.runs
        )
    except UserError:  # The formula does not cover this objective.
        electra = math.nan
    by_run = (
        conventions.six_nd(parameters, read, one.cost.running_teacher_parameters)
        for one, read in zip(point.runs, tokens, strict=True)
    )
    return {
        "flops_electra": float(electra),
        "flops_6nd": float(sum(sum(parts.values()) for parts in by_run)),
        "pretrain_tokens": sum(tokens),
        "parameters": parameters,
    }


def _notes(plan: Plan, auto_dtypes: list[str], table: pd.DataFrame) -> StudyNotes:
    notes, warnings = list(plan.notes), []
    known, awaited, whole = (
        [*points, *stages_of(points)]
        for points in (plan.points(), plan.awaited_points(), plan.outline)
    )
    if left := plan.unscored(known) + sum(len(point.readouts) for point in awaited):
        planned = sum(len(point.readouts) for point in whole)
        warnings.append(f"{UNFINISHED}: {left} of {planned} read-outs are still to run.")
    if plan.ladder:
        notes, warnings = notes + plan.ladder.notes(table), warnings + plan.ladder.warnings()
    if len(auto_dtypes) > 1:  # They began at the same moment, or under version 0.1.0.
        warnings.append(
            "Some of this study's jobs ran in float32 on a CPU, and others in bfloat16 on an "
            "accelerator. Each job's run.json names its devices."
        )
    finished, held_back = plan.sweep_results(), dict[str, list[str]]()
    for sweep in (sweep for sweep in plan.sweeps if sweep in finished):
        edges: dict[str, list[str]] = {}
        for what, macro, choice in finished[sweep].choices():
            notes.append(f"The learning rate of {sweep.title} for {what} is {choice}.")
            if choice.is_at_edge:
                edges.setdefault(macro, []).append(f"{choice.rate:g} for {what}")
        for macro, rates in edges.items():
            held_back.setdefault(f"{macro} ({', '.join(rates)})", []).append(sweep.title)
    warnings += [
        f"{AT_EDGE} {listed(titles)} is at the edge of {edge}, so a better one may lie "
        "beyond. Move the grid, or raise SEARCH_EXTENSIONS."
        for edge, titles in held_back.items()
    ]
    return StudyNotes(notes, warnings, [methods.record(plan)])


def _ledger(plan: Plan) -> Ledger:
    folder = plan.folder
    spent = {name: cost.read(folder.path / name) for name in folder.subfolders()}
    stages: dict[str, Stage] = dict.fromkeys(run_folders(plan.sweep_jobs), "search")
    trials = [folder.readout(p, r) for one in plan.sweeps for p in one.points for r in p.readouts]
    stages |= dict.fromkeys(trials, "search")
    history = {}
    for points in along_trunks(plan.points()):
        trunk: list[str] = []
        for point in points:
            trunk += [folder.trunk(point)] if point.trunk else []
            past = [*trunk, *map(folder.pretraining, point.stages or [point])]
            stages |= dict.fromkeys(past, "pretraining")
            if ranking := plan.ranking(point):
                stages[folder.readout(point, ranking)] = "search"
            for scored in (point, *point.stages):
                stages |= {folder.readout(scored, one): "fine-tuning" for one in scored.readouts}
            # By its speed, since a trunk's pieces can overlap and a killed run repeats steps.
            timed = [one for name in past for one in spent.get(name, {}).values()]
            if steady := sum(one.steady_flops for one in timed):
                hours = sum(one.steady_device_hours for one in timed)
                history[past[-1]] = hours * point.flops / steady

    entries = []
    for name, activities in spent.items():
        for activity, one in activities.items():
            stage = stages.get(name, "earlier configs")
            stage = "scoring" if (stage, activity) == ("fine-tuning", "scoring") else stage
            energy = cost.energy_of(folder.path / name, activity, one)
            measured = energy.kwh, max(one.device_hours - energy.unmeasured_hours, 0)
            entries.append(Entry(name, stage, one.flops, one.device_hours, one.device, *measured))
    design = plan.design
    assumed = design.watts, design.pue, design.grid_intensity
    return Ledger(entries, history, *assumed, inherited_flops(design), *working_time.read(folder))

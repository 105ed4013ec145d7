"""What a reader must know of a study's arms, and what another study must share to join it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from isoflop import settings
from isoflop.analysis.results import VARIES
from isoflop.analysis.terms import BASELINE, flops_text, listed
from isoflop.study.design import Design
from isoflop.study.fairness import differences
from isoflop.study.grid import Grid, GridPoint, Rates
from isoflop.study.search.sweep import first_grids, plan_sweeps
from isoflop.tasks.catalog import Catalog
from isoflop.training import own_code
from isoflop.training.run import Run
from isoflop.workflows.jobs import teachers
from isoflop.workflows.train import untrained_parts

_FOLLOWS_FROM_OBJECTIVE = (
    "objective.", "code.", "training.duration.", "data.window", "data.separate_documents",
    "data.every_script", "data.isolating_gap", "sequence.", "teacher.",
)  # fmt: skip


def about(grid: Grid, points: Sequence[GridPoint]) -> list[str]:
    """Returns the sentences that are printed with the plan and with the results."""
    design = grid.design
    sizes = list(zip(design.arms, grid.series, strict=False))
    first_sizes = [next(one for one in sizes if one[0].name == name) for name in design.arm_names]
    # Of an arm with domains, the first stage.
    runs = [(arm, grid.points(one, Rates())[0].runs[0]) for arm, one in first_sizes]
    configs = [
        (arm.name, settings.flatten(settings.describe(run.identity)) | arm.readout_settings
         | {"weights": f"{run.cost.total_parameters:,}"} | getattr(arm.pretraining, "sequence", {}))
        for arm, run in runs
    ]  # fmt: skip
    # With several sizes, the first one's weights would say nothing of the rest.
    untold = _FOLLOWS_FROM_OBJECTIVE + ("weights",) * (len(sizes) > len(first_sizes))
    notes = [
        f"The arms also differ in {difference}."
        for difference in differences(configs)
        if not difference.startswith(untold)
    ]
    notes += _on_starts(design, [(arm.name, run) for arm, run in runs])
    if design.has_domains:
        notes.append(
            "Each domain has a stage, with an equal part of the budget and a schedule and an "
            "optimiser that start again. The tasks are scored after the last."
        )
        overlaps = (grid.builder.domain_overlaps(arm.pretraining) for arm in design.arms)
        notes += dict.fromkeys(caveat.text for caveat in itertools.chain(*overlaps))
    notes += [
        f"{name} is a fixed point, with a corpus and a vocabulary of its own. Its FLOPs are as "
        "published, and its interval leaves out the variation of pretraining."
        for name in design.fixed_points or {}
    ]
    notes += dict.fromkeys(
        f"{one.arm} has no score on {' or '.join(tasks)}: its objective needs `scorers` and "
        "`score_tokens`, as in docs/new_objective.md."
        for one in grid.series
        if one.arm != BASELINE and (tasks := grid.left_out(one))
    )
    whole = (point for point in points if not point.stages)
    could_share = [p for p in whole if p.run and p.run.training.schedule.trunk(p.run.steps)]
    notes += [
        f"{name} shares no trunk: its objective follows the budget, or its data is streamed."
        for name in dict.fromkeys(point.arm for point in could_share if not point.trunk)
    ]
    if design.learning_rates and not points[0].tunings:
        notes.append("The search compares rates on a cloze of held-out text that no task uses.")
    if design.search_proxy:
        notes.append("The search tries one size of each arm, whose rates serve all its sizes.")
        sweeps = plan_sweeps(grid, first_grids(grid))
        risks = (risk for sweep in sweeps for one in sweep.series for risk in sweep.caveats(one))
        notes += dict.fromkeys(f"Some sizes get a caveat: {risk.text}" for risk in risks)
    if design.num_sizes > 1 and points[0].tunings and not design.readout.chooses:
        notes.append("Every read-out holds out some training examples, and is scored on them too.")
    notes += [
        f"The sizes of {name} are ranked by their scores on held-out examples. A loss would need "
        "held-out text, and one vocabulary, length and corruption for all."
        for name in design.arm_names
        if design.num_sizes > 1 and name not in grid.ranked_by
    ]
    remarks = dict.fromkeys(r.built.evaluator.store.about["remark"] for r in points[0].tunings)
    return [*notes, *filter(None, remarks)]


def inherited_flops(design: Design) -> dict[str, float | None]:
    """Returns what it took, if that is known, to train the arms' starting models and teachers."""
    return _of_starts(design) | {
        f"the teacher {teacher.folder}": teachers.cost_of(teacher, arm.pretraining.objective)
        for arm in design.arms
        if (teacher := arm.pretraining.teacher)
    }


def _of_starts(design: Design) -> dict[str, float | None]:
    return {
        path: design.initial_checkpoint_flops or teachers.pretraining_flops(arm.pretraining.start)
        for arm in design.arms
        if (path := arm.pretraining.checkpoint) and arm.pretraining.start
    }


def _on_starts(design: Design, runs: Sequence[tuple[str, Run]]) -> Iterator[str]:
    paths = {arm.name: arm.pretraining.checkpoint for arm in design.arms}
    for path, flops in _of_starts(design).items():
        cost = f"{flops_text(flops)} FLOPs are" if flops else "FLOPs (INITIAL_CHECKPOINT_FLOPS) are"
        arms = listed(name for name in paths if paths[name] == path)
        yield (
            f"The weights of {arms} start as {path}, whose own {cost} in no budget. The baseline "
            f"{BASELINE} is that model as it is."
        )
    taught = {name: str(run.teacher.folder) for name, run in runs if run.teacher}
    for path in dict.fromkeys(taught.values()):
        arms = listed(name for name in taught if taught[name] == path)
        yield f"The teacher of {arms} is {path}. Its passes are charged, but not its training."
    for name, run in runs:
        if run.start and (parts := untrained_parts(run, run.start)):
            yield f"In {name}, fresh weights stand for what its start lacks: {listed(parts)}."


def variable_keys(design: Design, first_runs: Sequence[Run]) -> dict[str, str]:
    """Returns a key for each variable. The first arm speaks for all in those that do not vary."""
    arm, first_run = design.arms[0], first_runs[0]
    read = first_run.provenance["data"]
    if len(first_runs) > 1:  # Its domains, in whatever order and with whatever replay.
        each = (run.provenance["data"]["tokens"].split("+") for run in first_runs)
        read = read | {"tokens": sorted({*itertools.chain(*each)})}
    job, readout = arm.pretraining, dataclasses.replace(arm.readout, catalog=Catalog())
    protocol = [
        *(job.training, job.feature_lengths, job.packing),
        *(readout, design.split, design.num_sizes > 1),
        *(sorted(design.learning_rates), sorted(design.finetune_learning_rates)),
        design.search_budget,
        design.search_budget and (len(design.search_seeds), design.search_extensions),
        own_code.of_readout(),  # So scores of unlike code never share a curve.
        *["proxy"] * design.search_proxy,
    ]
    shared = {
        "corpus": settings.fingerprint(
            [read.get(name) for name in ("tokens", "shares", "corpus_tokens", "first_examples")]
            + [job.join_documents]
        ),
        "vocabulary": first_run.vocabulary.fingerprint,
        "protocol": settings.fingerprint(protocol),
    }
    return {name: VARIES if name in design.variables else key for name, key in shared.items()}

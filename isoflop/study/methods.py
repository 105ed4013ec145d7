"""Records how a study was run, so that its report can write the methods paragraph without JAX."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

from isoflop import settings, storage
from isoflop.analysis.paper import references
from isoflop.data.readers import hub
from isoflop.objectives import Objective
from isoflop.objectives.downstream.head import Head
from isoflop.objectives.mixtures import ObjectiveMixture, ObjectiveSchedule
from isoflop.study.domains import ContinuedPretraining
from isoflop.study.grid import GridPoint, Measurement, Readout
from isoflop.study.plan import Plan
from isoflop.tasks.built_in import BUILT_IN

_JOINED = {
    settings.stored_name(ObjectiveMixture): " mixed with ",
    settings.stored_name(ObjectiveSchedule): " followed by ",
}


def record(plan: Plan) -> dict[str, Any]:
    """Returns `methods` of study.json: facts on each arm, and the user's own BibTeX entries."""
    by_arm: dict[str, list[tuple[GridPoint, Readout | Measurement]]] = {}
    for point in plan.points():
        for readout in point.readouts:
            by_arm.setdefault(readout.arm, []).append((point, readout))
    tasks = dict.fromkeys(readout.spec.task for its in by_arm.values() for _, readout in its)
    of_task = {task: _entries_of_task(plan, task) for task in tasks}
    bibtex = {key: entry for its in of_task.values() for key, entry in its.items()}
    arms = {}
    for name in (name for name in plan.design.arm_names if name in by_arm):
        job = next(arm.pretraining for arm in plan.design.arms if arm.name == name)
        points = list(dict.fromkeys(point for point, _ in by_arm[name]))
        runs = [run for point in points for run in point.runs]
        objective, cites = _named(job.objective, bibtex)
        described = settings.flatten(settings.describe(job.objective))
        sizes = [arm for arm in plan.design.arms if arm.name == name]
        facts = {
            "objective": objective,
            "cites": cites,
            "settings": {k: v for k, v in described.items() if _is_to_print(k, v)},
            "corpus": [] if points[0].stages else list(map(_short, job.task or job.corpus or ())),
            "domains": list(job.names) if isinstance(job, ContinuedPretraining) else [],
            "start": job.checkpoint and _short(job.checkpoint),
            "has_teacher": any(run.teacher for run in runs),
            "rates": sorted({run.training.schedule.peak_rate for run in runs}),
            "most_epochs": max((run.epochs for run in runs if run.epochs > 0), default=None),
            "shares_trunk": len({point.spec.budget for point in points if point.trunk}) > 1,
            "search": _search(plan),
        }
        varying: dict[str, set[Any]] = {  # An arm's sizes may differ in these.
            "vocabulary": {run.vocabulary.ids.size for run in runs},
            "optimiser": {settings.stored_name(type(run.training.optimizer)) for run in runs},
            "schedule": {settings.stored_name(type(run.training.schedule)) for run in runs},
            "parametrisation": {
                (scaling := run.learner.model.parametrisation) and scaling.kind for run in runs
            },
            "batch_size": {run.training.batch_size for run in runs},
            "length": {arm.pretraining.feature_lengths["inputs"] for arm in sizes},
        }
        facts |= {fact: its.pop() for fact, its in varying.items() if len(its) == 1}
        facts["tasks"] = {
            task: _learning([r for _, r in by_arm[name] if r.spec.task == task])
            | {"cites": list(of_task[task])}
            for task in tasks
        }
        arms[name] = facts
    return {"arms": arms, "bibtex": bibtex}


def _is_to_print(name: str, value: object) -> bool:
    """A teacher is a path on this machine."""
    return isinstance(value, bool | int | float | str) and "teacher" not in name


def _named(objective: Objective, bibtex: dict[str, str]) -> tuple[str, list[str]]:
    """Returns its name in words and the keys to cite. The user's entries are added to `bibtex`."""
    cls = type(objective)
    name = settings.stored_name(cls)
    if name in _JOINED:
        parts = [_named(part, bibtex) for part in objective.objectives]  # type: ignore[attr-defined]
        words = _JOINED[name].join(dict.fromkeys(words for words, _ in parts))
        return words, [key for _, keys in parts for key in keys]
    if name in references.OBJECTIVES and cls.__module__.startswith("isoflop."):
        words, key = references.OBJECTIVES[name]
        return words, [key]
    bibtex |= (own := _entries_of_class(cls))
    return name, list(own)


def _entries_of_class(cls: type) -> dict[str, str]:
    """Those in its docstring, and in the comment above it, which no fingerprint covers."""
    # gin wraps a class in another of the same name.
    *_, written = (one for one in cls.__mro__ if one.__name__ == cls.__name__)
    try:
        comment = re.sub(r"(?m)^# ?", "", inspect.getcomments(written) or "")
    except SyntaxError:  # Its file is being edited, which must not cost the study its results.
        comment = ""
    return references.entries_in(f"{comment}\n{inspect.cleandoc(written.__doc__ or '')}")


def _entries_of_task(plan: Plan, name: str) -> dict[str, str]:
    if name in BUILT_IN:
        readout = plan.design.readout
        return _entries_of_class(
            type(plan.builder.task(readout.catalog, name, readout.feature_lengths))
        )
    if hub.is_name(name) or not (file := storage.path_of(name) / references.FILE_NAME).is_file():
        return {}
    return references.entries_in(file.read_bytes().decode(errors="replace"))


def _learning(readouts: Sequence[Readout | Measurement]) -> dict[str, Any]:
    if not (tunings := [one for one in readouts if isinstance(one, Readout)]):
        return {}
    runs = [one.built.run for one in tunings]
    return {
        "steps": sorted({run.steps for run in runs}),
        "batch_sizes": sorted({run.training.batch_size for run in runs}),
        "length": max(one.spec.settings.feature_lengths["inputs"] for one in tunings),
        "rates": sorted({run.training.schedule.peak_rate for run in runs}),
        "as_encoder": all(one.spec.settings.protocol == "shared" for one in tunings)
        and all(isinstance(run.learner.objective, Head) for run in runs)
        and not any(run.learner.model.reads_leftwards for run in runs),
    }


def _search(plan: Plan) -> dict[str, Any] | None:
    design = plan.design
    grids = {"pretraining": design.learning_rates, "the tasks": design.finetune_learning_rates}
    if not design.search_budget:
        return None
    searched = [what for what, rates in grids.items() if rates]
    return {
        "of": searched, "budget": design.search_budget, "seeds": len(design.search_seeds),
        "proxy": design.search_proxy,
    }  # fmt: skip


def _short(name: str) -> str:
    """A path's last part, which is all that a paper should show of it."""
    return name.rstrip("/").rpartition("/")[2] or name

"""Resolves a study's arms from gin, and refuses an unfair one. No data is opened here."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from isoflop import settings
from isoflop.analysis.terms import Variable
from isoflop.config import gin_config, gin_sources
from isoflop.config.gin_config import Resolved
from isoflop.config.gin_flags import GinFlags
from isoflop.errors import UserError
from isoflop.study.design import Study
from isoflop.workflows.jobs import Pretraining, TrainingJob
from isoflop.workflows.jobs.finetuning import FineTuning

Job = TypeVar("Job", bound=TrainingJob)

_BASE = ("runs/study.gin",)
_SET_BY_THE_STUDY = {
    "TRAIN_STEPS": "BUDGETS", "TRAIN_FLOPS": "BUDGETS", "TRAIN_TOKENS": "BUDGETS",
    "TRAIN_EPOCHS": "BUDGETS", "RANDOM_SEED": "SEEDS",
}  # fmt: skip
_CORPUS_FIELDS = ("corpus", "corpus_tokens", "task", "mixing", "join_documents")


@dataclasses.dataclass(frozen=True)
class Arm:
    """One of ARMS, at one of SIZES. Its `pretraining` still lacks a length and a seed."""

    name: str
    pretraining: Pretraining
    readout: FineTuning
    budgets: tuple[float, ...]
    gin_text: str

    @property
    def corpus(self) -> dict[str, Any]:
        job = self.pretraining
        named = {name: getattr(job, name) for name in _CORPUS_FIELDS}
        return _flat(named | {"data_dir": job.catalog.data_dir})

    @property
    def protocol(self) -> dict[str, Any]:
        job = self.pretraining
        how = {"training": job.training, "lengths": job.feature_lengths, "packing": job.packing}
        return _flat(how | {"readout": readout_settings(self.readout)})


def resolve_study(flags: GinFlags) -> tuple[Study, list[Arm]]:
    sources = gin_sources.collect(flags, _BASE)
    for source in sources:  # A dict would keep the last of two arms of one name.
        written = re.search(r"^ARMS\s*=\s*\{(.*?)\}\s*$", source.text, re.MULTILINE | re.DOTALL)
        names = re.findall(r"""(?:^|,)\s*['"]([^'"]+)['"]\s*:""", written[1] if written else "")
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"{source.name}: ARMS names {twice[0]} twice.")
    shared = gin_config.resolve(sources, unneeded=["OBJECTIVE"])
    study = shared.value
    if not isinstance(study, Study):
        raise UserError("This config is not a study. Use `isoflop train` or `isoflop eval`.")

    arms, resolutions = [], [shared]
    for name, parts in study.arms.items():
        for size in study.sizes or [()]:
            sources = gin_sources.collect(flags, _BASE, (*parts, *size))
            try:
                job, own = (gin_config.resolve(sources, macro) for macro in ("PRETRAINING", "JOB"))
                _check_own_lines(job, own, shared)
            except UserError as error:
                raise UserError(f"In the arm {name}: {error}") from None
            readout = dataclasses.replace(own.value.readout, catalog=study.readout.catalog)
            readout = _at_lowest(readout, study.finetune_learning_rates)
            pretraining = _at_lowest(job.value, study.learning_rates)
            arms.append(Arm(name, pretraining, readout, own.value.budgets, job.text))
            resolutions += [job, own]
    gin_config.check_all_used(resolutions)
    require_alike(study, "corpus", [(arm.name, arm.corpus) for arm in arms])
    require_alike(study, "protocol", [(arm.name, arm.protocol) for arm in arms])
    readout = _at_lowest(study.readout, study.finetune_learning_rates)
    return dataclasses.replace(study, readout=readout), arms


def readout_settings(readout: FineTuning) -> dict[str, Any]:
    """All that says how a task is learned, and nothing of where its data or results lie."""
    described = settings.describe(readout)
    return {name: value for name, value in described.items() if name != "catalog"}


def require_alike(
    study: Study,
    variable: Variable,
    arms: Sequence[tuple[str, Mapping[str, Any]]],
    remedy: str = "Make them alike",
) -> None:
    if variable not in study.variables and (found := next(differences(arms), None)):
        raise UserError(
            f"The arms differ in their {variable}, so the study would not be fair. They differ in "
            f"{found}. {remedy}, or add {variable!r} to VARIABLES if that is what is studied."
        )


def differences(arms: Sequence[tuple[str, Mapping[str, Any]]]) -> Iterator[str]:
    """Each setting on which the arms disagree, with who has which value."""
    for name in dict.fromkeys(name for _, config in arms for name in config):
        sides: dict[str, dict[str, None]] = {}
        for arm, config in arms:
            sides.setdefault(str(config.get(name)), {})[arm] = None
        if len(sides) > 1:
            yield f"{name}: " + "; ".join(f"{v} ({', '.join(who)})" for v, who in sides.items())


def _check_own_lines(job: Resolved, own: Resolved, shared: Resolved) -> None:
    for (macro, _), place in job.set_by_user.items():
        if macro in _SET_BY_THE_STUDY:
            raise UserError(
                f"{place}: a study sets {macro} itself. Use {_SET_BY_THE_STUDY[macro]}."
            )
    # The read-out pins its optimiser, so only a binding with its scope reaches that.
    unpinned = frozenset(key for key in own.used if not key[0].startswith("readout"))
    for key, place in job.set_by_user.items() - shared.set_by_user.items():
        reader = own if key[0] else dataclasses.replace(own, used=unpinned)
        if not job.uses(key) and not reader.uses(key):
            gin_config.check_all_used([dataclasses.replace(job, set_by_user={key: place})])
            raise UserError(f"{place}: {key[0]} has no effect on this arm.")
    for field in dataclasses.fields(Study):
        mine, everyones = (getattr(study.value, field.name) for study in (own, shared))
        if field.name not in ("readout", "budgets") and mine != everyones:
            raise UserError(f"all arms share {field.name.upper()}. Set it outside ARMS.")


def _at_lowest(job: Job, rates: Sequence[float]) -> Job:
    """A grid replaces whatever rate was set."""
    if not rates:
        return job
    schedule = dataclasses.replace(job.training.schedule, peak=min(rates))
    return dataclasses.replace(job, training=dataclasses.replace(job.training, schedule=schedule))


def _flat(value: Any) -> dict[str, Any]:
    return settings.flatten(settings.describe(value))

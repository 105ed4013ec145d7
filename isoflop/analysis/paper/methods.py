"""The methods paragraph. It says what the results and the study's record show, and no more."""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from isoflop.analysis.paper import references
from isoflop.analysis.paper.labels import Labels
from isoflop.analysis.paper.latex import prose
from isoflop.analysis.paper.tables import READ_OUTS, seeds_sentence
from isoflop.analysis.results import PUBLISHED
from isoflop.analysis.statistics.points import MEAN, Point
from isoflop.analysis.terms import counted, listed, power_text
from isoflop.metrics.averages import AVERAGES

# One of the "methods" in a study.json, as study/methods.py records them.
Record = Mapping[str, Any]

_CITE = "\0"  # The keys of a citation stand between two of these.
_SCHEDULES = {
    "Constant": "a constant rate", "InverseSqrt": "an inverse-square-root schedule",
    "LinearDecay": "a linear warm-up and decay", "Trapezoid": "a warmup-stable-decay schedule",
}  # fmt: skip
_CORPORA = {"c4": "C4", "wikipedia": "Wikipedia", "imdb_reviews": "IMDb's film reviews"}
_MOST_SETTINGS, _MOST_SIZES = 3, 2


@dataclasses.dataclass(frozen=True)
class Methods:
    """A paragraph, the BibTeX entries that it may cite, and its arms with their names in full."""

    marked: str
    entries: Mapping[str, str]
    arms: Mapping[str, str]

    @property
    def text(self) -> str:
        """Without citations."""
        return _uncited(self.marked)

    def latex(self) -> str:
        """Cites with natbib's \\citep, or else with \\cite."""
        first, *rest = self.marked.split(_CITE)
        parts = [prose(first)]
        for keys, after in zip(rest[::2], rest[1::2], strict=True):
            parts.append(rf"~\citep{{{keys}}}" + " " * after.startswith(" ") + prose(after))
        lines = textwrap.wrap("".join(parts), 100, break_long_words=False, break_on_hyphens=False)
        return "\n".join([r"\providecommand{\citep}{\cite}", *lines, ""])

    def bibtex(self) -> str:
        keys = (key for keys in self.marked.split(_CITE)[1::2] for key in keys.split(","))
        return "\n".join(f"{self.entries[key]}\n" for key in dict.fromkeys(keys))


def methods(
    points: Sequence[Point],
    records: Sequence[Record],
    labels: Labels,
    spent: Mapping[str, Mapping[str, Any]],
) -> Methods:
    """Describes the study of `points`. `spent` is its ledger's totals, and may be empty."""
    own = [point for point in points if point.budget and point.convention != PUBLISHED]
    entries = references.built_in() | {k: v for r in records for k, v in r["bibtex"].items()}
    if not own:
        return Methods("", entries, {})
    arms = list(dict.fromkeys(point.arm for point in own))
    facts = {arm: _agreed(arm, records) for arm in arms}  # One that is silent silences the rest.
    sentences = [
        *_arms(own, facts, labels),
        *_models(own, facts, labels),
        *_pretraining(facts),
        *_tasks(own, facts, labels),
        *_search(facts),
        seeds_sentence(own, "we give"),
    ]
    known = {point.evidence for point in own if not (point.diverged or point.is_loss)}
    if known == {"paired"} and len(arms) > 1:
        sentences.append("Arms are compared on the same bootstrap draws of the examples.")
    sentences.append("Intervals are not corrected for the number of comparisons.")
    if total := spent.get("total"):
        devices = listed("CPU" if name == "cpu" else name for name in total["devices"])
        sentences.append(
            f"In all, the study took {power_text(total['flops'])} FLOPs and "
            f"{total['device_hours']:.3g} device-hours ({devices})."
        )
    in_full = {arm: _uncited(_arm(arm, facts, labels)) for arm in arms}
    return Methods(" ".join(sentences), entries, in_full)


def _agreed(arm: str, records: Sequence[Record]) -> Record:
    """Returns the facts on an arm in which the studies that have it do not differ."""

    def common(each: Sequence[Record]) -> dict[str, Any]:
        return {name: _shared(each, name) for name in each[0] if _shared(each, name) is not None}

    if not (each := [record["arms"][arm] for record in records if arm in record["arms"]]):
        return {}
    tasks = dict.fromkeys(task for one in each for task in one["tasks"])
    by_task = {t: common([one["tasks"][t] for one in each if t in one["tasks"]]) for t in tasks}
    return common(each) | {"tasks": by_task}


def _cited(text: str, keys: Iterable[str]) -> str:
    joined = ",".join(dict.fromkeys(keys))
    return text + f"{_CITE}{joined}{_CITE}" * bool(joined)


def _uncited(text: str) -> str:
    return "".join(text.split(_CITE)[::2])


def _shared(facts: Iterable[Record], name: str) -> Any:
    """Returns a fact if all have the same, and otherwise None."""
    first, *rest = [one.get(name) for one in facts] or [None]
    return first if all(other == first for other in rest) else None


def _span(numbers: Iterable[float], text: Callable[[float], str] = "{:,.0f}".format) -> str:
    numbers = list(numbers)
    return " to ".join(dict.fromkeys(map(text, (min(numbers), max(numbers)))))


def _millions(number: float) -> str:
    size, unit = (
        (1e9, "B") if number >= 999.5e6 else (1e6, "M") if number >= 999.5e3 else (1e3, "K")
    )
    return f"{number / size:.{0 if number >= 9.95 * size else 1}f}{unit}"


def _arms(points: Sequence[Point], facts: Mapping[str, Record], labels: Labels) -> Iterator[str]:
    told = [_arm(arm, facts, labels) for arm in facts]
    budgets = sorted({point.budget for point in points})
    is_grid = len({(point.arm, point.budget) for point in points}) == len(facts) * len(budgets)
    at = listed(map(power_text, budgets)) if is_grid else _span(budgets, power_text)
    counts = {point.convention for point in points} == {"executed"} and all(facts.values())
    is_long = len(told) > 1 and any(", " in one or " and " in one for one in told)
    names = f"{'; '.join(told[:-1])}; and {told[-1]}" if is_long else listed(told)
    verb = f"compare {len(told)} pretraining setups, or arms:" if len(told) > 1 else "study"
    yield (
        f"We {verb} {names}. {'Each' if len(told) > 1 else 'It'} is pretrained for {at} FLOPs"
        + ", as counted from the operations of its training step" * counts
        + "."
    )


def _models(points: Sequence[Point], facts: Mapping[str, Record], labels: Labels) -> Iterator[str]:
    sizes: dict[str, dict[str, None]] = {}
    for point in sorted((p for p in points if p.model), key=lambda p: p.costs["parameters"]):
        sizes.setdefault(point.arm, {})[labels.model(point.model)] = None
    users: dict[str, list[str]] = {}
    for arm in filter(sizes.get, facts):
        first, *_, last = [*sizes[arm]] * 2
        span = f"{len(sizes[arm])} sizes from {first} to {last}"
        told = span if len(sizes[arm]) > _MOST_SIZES else listed(sizes[arm])
        users.setdefault(told, []).append(_name(arm, facts, labels))
    if users:
        models = [m + f" for {listed(its)}" * (len(its) < len(facts)) for m, its in users.items()]
        units = " (layers × width)" * all("×" in model for model in users)
        is_one = len({point.model for point in points}) == 1
        subject = f"The model{units} is" if is_one else f"The models{units} are"
        yield f"{subject} {'; '.join(models)}."
        weights = [point.costs["parameters"] for point in points]
        if all(n > 0 for n in weights):
            yield f"A model has {_span(weights, _millions)} weights."
    if kind := _shared(facts.values(), "parametrisation"):
        name, key = references.PARAMETRISATIONS[kind]
        yield f"Weights and learning rates are scaled by {_cited(name, [key])}."
    if len({(p.arm, p.budget, p.model) for p in points}) > len({(p.arm, p.budget) for p in points}):
        how = ", by held-out loss" * any(math.isfinite(p.held_out_loss) for p in points)
        yield f"Where an arm has several sizes at a budget, we report the best{how}."


def _name(arm: str, facts: Mapping[str, Record], labels: Labels) -> str:
    """Its label, without a capital that only a legend needs."""
    label, objective = labels.arm(arm), facts[arm].get("objective", "")
    return objective if objective.lower() == label.lower() else label


def _arm(arm: str, facts: Mapping[str, Record], labels: Labels) -> str:
    label, mine = _name(arm, facts, labels), facts[arm]
    if "objective" not in mine:
        return label
    # Arms of one objective are told apart by their settings.
    twins = [one for one in facts.values() if one.get("objective") == mine["objective"]]
    own = [
        f"{name} = {value}"
        for name, value in mine.get("settings", {}).items()
        if any(twin.get("settings", {}).get(name) != value for twin in twins)
    ]
    name = mine["objective"] + f" with {listed(own)}" * (0 < len(own) <= _MOST_SETTINGS)
    return _cited(name + f" ({label})" * (name != label), mine.get("cites", ()))


def _pretraining(facts: Mapping[str, Record]) -> Iterator[str]:
    def shared(name: str) -> Any:
        return _shared(facts.values(), name)

    if corpus := shared("corpus"):
        names = listed(_cited(_CORPORA.get(n, f'"{n}"'), references.of_data(n)) for n in corpus)
        ids = f", with a vocabulary of {size:,} tokens" if (size := shared("vocabulary")) else ""
        is_named = corpus != ["corpus"]
        yield f"The corpus is {names}{ids}." if is_named else f"We use one corpus{ids}."
        if all(epochs := [one.get("most_epochs") or 0 for one in facts.values()]):
            yield f"Runs make up to {float(f'{max(epochs):.2g}'):,g} passes over it."
    if domains := shared("domains"):
        yield f"Training goes through the domains {listed(domains)}, in that order."
    if starts := {one["start"] for one in facts.values() if one.get("start")}:
        whose = "Training starts" if shared("start") else "Some arms start"
        yield f"{whose} from {listed(sorted(starts), 'or')}, whose own FLOPs are not counted."
    if any(one.get("has_teacher") for one in facts.values()):
        yield "A teacher's passes are counted, but not its own training."
    if (optimiser := shared("optimiser")) and (schedule := shared("schedule")):
        keys = [references.OPTIMISERS[optimiser]] if optimiser in references.OPTIMISERS else []
        how = [_cited(optimiser, keys), _SCHEDULES.get(schedule, f"the schedule {schedule}")]
        if len(rates := shared("rates") or []) == 1:
            how.append(f"a peak learning rate of {rates[0]:g}")
        if (size := shared("batch_size")) and (length := shared("length")):
            how.append(f"batches of {size:,} sequences of {length:,} tokens")
        yield f"Pretraining uses {listed(how)}."
    if shared("shares_trunk"):
        decay = ", and each has its own decay" * (shared("schedule") == "Trapezoid")
        yield f"The budgets of one seed branch off one run{decay}."


def _tasks(points: Sequence[Point], facts: Mapping[str, Record], labels: Labels) -> Iterator[str]:
    def of(task: str) -> list[Record]:
        arms = dict.fromkeys(point.arm for point in points if point.task == task)
        return [facts[arm].get("tasks", {}).get(task, {}) for arm in arms]

    def named(tasks: Iterable[str]) -> str:
        return listed(
            _cited(labels.task(task), _shared(of(task), "cites") or references.of_data(task))
            for task in tasks
        )

    scores = [p for p in points if p.task not in (MEAN, *AVERAGES) and not p.is_loss]
    if zero_shot := dict.fromkeys(point.task for point in scores if point.scorer):
        differ = len({point.scorer for point in scores if point.scorer}) > 1
        how = ", each objective by its own scoring rule" * differ
        yield f"We score {named(zero_shot)} zero-shot{how}."
    if learned := dict.fromkeys(point.task for point in scores if not point.scorer):
        ways = dict.fromkeys(p.protocol.partition(" ")[0] for p in scores if not p.scorer)
        how = listed((READ_OUTS.get(way, way) for way in ways if way), "or")
        each = [one for task in learned for one in of(task)]
        sentence = f"We score {named(learned)}" + f" after {how}" * bool(how)
        if all({"steps", "batch_sizes"} <= one.keys() for one in each):
            sentence += (
                f" for {_span(n for one in each for n in one['steps'])} steps of "
                f"{_span(n for one in each for n in one['batch_sizes'])} examples"
            )
            if length := _shared(each, "length"):
                sentence += f" of at most {length:,} tokens"
            rates = _shared(each, "rates") or []
            sentence += f", at a learning rate of {rates[0]:g}" if len(rates) == 1 else ""
        yield f"{sentence}."
        if _shared(each, "as_encoder"):
            yield "For this, every model is read as an encoder, with a new head."
    if any(point.is_loss for point in points):
        yield "Losses are on held-out text, and are compared only where they are the same quantity."
    if partial := dict.fromkeys(labels.task(point.task) for point in scores if point.partial):
        yield f"Scores on {listed(partial)} are not on the whole official split."


def _search(facts: Mapping[str, Record]) -> Iterator[str]:
    if search := _shared(facts.values(), "search"):
        yield (
            f"The learning rates of {listed(search['of'])} are chosen for each arm on held-out "
            f"data, at {power_text(search['budget'])} FLOPs and with "
            f"{counted(search['seeds'], 'separate seed')}."
        )
        if search.get("proxy"):
            yield "They are searched at one size, and used at every size."

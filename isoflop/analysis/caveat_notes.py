"""Tells the caveats of many points together: a mark beside each score, and a note for each kind."""

import string
from collections.abc import Sequence

from isoflop.analysis.paper.labels import Labels
from isoflop.analysis.statistics.points import Point
from isoflop.analysis.terms import flops_text, listed
from isoflop.caveats import Caveat

_MOST_SENTENCES = 6
# For a paper's reader, in place of the stored sentences, which name settings and files.
_IN_SHORT = {
    "own_scorer": "The arms score text by different rules, each by its objective's own.",
    "stand_in_split": "Another split stands in for a missing one, as dev does for a training set.",
    "documents_attend": "In pretraining, the documents in one sequence attend to each other.",
    "rate_at_edge": "The best learning rate was at an end of those tried.",
    "unused_decoder": "Only the encoder is used, though the decoder took a share of the FLOPs.",
}


class CaveatNotes:
    """Gives each kind of caveat that `points` have a letter."""

    def __init__(self, points: Sequence[Point], labels: Labels) -> None:
        self._points, self._labels = points, labels
        self._kinds: dict[str, dict[Caveat, list[Point]]] = {}
        for point in points:
            for caveat in point.caveats:
                self._kinds.setdefault(caveat.label, {}).setdefault(caveat, []).append(point)
        letters = string.ascii_lowercase
        self._letters = {
            label: letters[n % len(letters)] * (1 + n // len(letters))
            for n, label in enumerate(self._kinds)
        }

    def among(self, points: Sequence[Point]) -> "CaveatNotes":
        """Returns the notes on some of the points. Each kind keeps its letter."""
        fewer = CaveatNotes(points, self._labels)
        fewer._letters = self._letters
        return fewer

    def letters(self, labels: Sequence[str]) -> str:
        """Returns, for example, "a, c"."""
        return ", ".join(letter for label, letter in self._letters.items() if label in labels)

    def marks(self, labels: Sequence[str]) -> str:
        """Returns, for example, " [a, c]"."""
        return f" [{letters}]" if (letters := self.letters(labels)) else ""

    def notes(self, in_short: bool = False) -> list[str]:
        """Returns a note for each kind, with its sentences and the results that each is about."""
        notes, order = [], list(self._letters)
        for label, by_caveat in sorted(self._kinds.items(), key=lambda its: order.index(its[0])):
            if in_short and (short := _IN_SHORT.get(next(iter(by_caveat)).kind)):
                notes.append(f"[{self._letters[label]}] {short}")
                continue
            told = [self._whose(its) + self._text(one, its) for one, its in by_caveat.items()]
            if len(told) > _MOST_SENTENCES:
                told[_MOST_SENTENCES:] = [f"results.csv has {len(told) - _MOST_SENTENCES} more."]
            notes.append(f"[{self._letters[label]}] {label.capitalize()}. {' '.join(told)}")
        return notes

    def _text(self, caveat: Caveat, its: Sequence[Point]) -> str:
        """Its sentence, with the label of the task that it starts with."""
        rest = caveat.text.removeprefix(task := its[0].task)
        return self._labels.task(task) + rest if rest.startswith((":", " (")) else caveat.text

    def _whose(self, its: Sequence[Point]) -> str:
        """Names the arms, and budgets if need be, unless all results on those tasks have it."""
        tasks = {point.task for point in its}
        others = [point for point in self._points if point.task in tasks and point not in its]
        spared = {point.arm for point in others}
        names = dict.fromkeys(
            self._labels.arm(p.arm)
            + f" at {flops_text(p.budget)}" * bool(p.arm in spared and p.budget)
            for p in its
        )
        return f"For {listed(names)}: " if others else ""


def labels_of(point: Point, but: Sequence[str] = ()) -> list[str]:
    return list(dict.fromkeys(c.label for c in point.caveats if c.label not in but))


def shared_labels(points: Sequence[Point]) -> list[str]:
    """Returns the kinds that all these points have."""
    return [label for label in labels_of(points[0]) if all(label in labels_of(p) for p in points)]

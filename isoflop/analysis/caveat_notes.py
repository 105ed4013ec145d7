"""Tells the caveats of many points together: a mark beside each score, and a note for each kind."""

import string
from collections.abc import Callable, Sequence

from isoflop.analysis.statistics.points import Point
from isoflop.analysis.terms import flops_text, listed
from isoflop.caveats import Caveat

_MOST_SENTENCES = 6


class CaveatNotes:
    """Gives each kind of caveat that `points` have a letter. `name` says what to call an arm."""

    def __init__(self, points: Sequence[Point], name: Callable[[str], str] = str) -> None:
        self._points, self._name = points, name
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
        fewer = CaveatNotes(points, self._name)
        fewer._letters = self._letters
        return fewer

    def letters(self, labels: Sequence[str]) -> str:
        """Returns, for example, "a, c"."""
        return ", ".join(letter for label, letter in self._letters.items() if label in labels)

    def marks(self, labels: Sequence[str]) -> str:
        """Returns, for example, " [a, c]"."""
        return f" [{letters}]" if (letters := self.letters(labels)) else ""

    def notes(self) -> list[str]:
        """Returns a note for each kind, with its sentences and the results that each is about."""
        notes, order = [], list(self._letters)
        for label, by_caveat in sorted(self._kinds.items(), key=lambda its: order.index(its[0])):
            told = [self._whose(its) + caveat.text for caveat, its in by_caveat.items()]
            if len(told) > _MOST_SENTENCES:
                told[_MOST_SENTENCES:] = [f"results.csv has {len(told) - _MOST_SENTENCES} more."]
            notes.append(f"[{self._letters[label]}] {label.capitalize()}. {' '.join(told)}")
        return notes

    def _whose(self, its: Sequence[Point]) -> str:
        """Names the arms, and budgets if need be, unless all results on those tasks have it."""
        tasks = {point.task for point in its}
        others = [point for point in self._points if point.task in tasks and point not in its]
        spared = {point.arm for point in others}
        names = dict.fromkeys(
            self._name(p.arm) + f" at {flops_text(p.budget)}" * bool(p.arm in spared and p.budget)
            for p in its
        )
        return f"For {listed(names)}: " if others else ""


def labels_of(point: Point, but: Sequence[str] = ()) -> list[str]:
    return list(dict.fromkeys(c.label for c in point.caveats if c.label not in but))


def shared_labels(points: Sequence[Point]) -> list[str]:
    """Returns the kinds that all these points have."""
    return [label for label in labels_of(points[0]) if all(label in labels_of(p) for p in points)]

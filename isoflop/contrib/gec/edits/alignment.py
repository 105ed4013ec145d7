"""Finds the tags that turn a sentence into its correction.

    source   A  ten    years            old  boy  go         school
    target   A  ten-year-old                 boy  goes to    school .
    changes     MERGE  SINGULAR, MERGE            VBZ, +to   +.

A word gets the first of its changes as its tag, and later passes make the others.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rapidfuzz.distance import LCSseq

from isoflop.contrib.gec.edits import tags
from isoflop.contrib.gec.edits.tags import APPEND, DELETE, KEEP, MERGES, REPLACE, SPLIT

Words = Sequence[str]
# For the start of the sentence and then for each word, the tags other than KEEP that it needs.
Changes = list[list[str]]

# A g-transformation is no distance. This only settles a tie in favour of fewer.
_NEARLY_FREE = 1e-6
_MOST_MERGED = 5
# Two stretches with more pairs of words than this have nothing in common worth the search.
_MOST_PAIRS = 10_000


class _Move(NamedTuple):
    """Turns as many words as it has `changes` into `written` words. With none, it appends."""

    changes: Changes
    written: int
    cost: float


def changes_between(source: Words, target: Words, g_transformations: bool = True) -> Changes:
    changes: Changes = [[] for _ in range(len(source) + 1)]
    for start, stop, first, last in differences(source, target):
        place = start
        for move in _cheapest(source[start:stop], target[first:last], g_transformations):
            changes[place + 1 : place + 1 + len(move.changes)] = move.changes
            place += len(move.changes)
            if not move.changes:
                changes[place].append(APPEND + target[first])
            first += move.written
    return changes


def tags_between(source: Words, target: Words) -> list[str]:
    return [next(iter(needed), KEEP) for needed in changes_between(source, target)]


def differences(source: Words, target: Words) -> list[tuple[int, int, int, int]]:
    """Where each stretch that differs starts and stops in the source, and in the target.

    The rest is a longest common subsequence. With difflib's greedy one, passes can go in circles.
    """
    found, i, j = [], 0, 0
    for same in LCSseq.editops(source, target).as_matching_blocks():
        if (same.a, same.b) != (i, j):
            found.append((i, same.a, j, same.b))
        i, j = same.a + same.size, same.b + same.size
    return found


def _cheapest(source: Words, target: Words, transform: bool) -> list[_Move]:
    """The moves of the least Levenshtein distance."""
    if len(source) * len(target) > _MOST_PAIRS:
        middle, other = len(source) // 2, len(target) // 2
        halves = (source[:middle], target[:other]), (source[middle:], target[other:])
        return [move for half in halves for move in _cheapest(*half, transform)]
    # From each pair of places to the end: the distance, and the first move.
    ahead = {(len(source), len(target)): (0.0, _Move([], 0, 0))}
    for i, j in itertools.product(range(len(source), -1, -1), range(len(target), -1, -1)):
        if moves := list(_moves(source, target, i, j, transform)):
            costs = [m.cost + ahead[i + len(m.changes), j + m.written][0] for m in moves]
            ahead[i, j] = min(costs), moves[costs.index(min(costs))]
    path, i, j = [], 0, 0
    while (i, j) != (len(source), len(target)):
        path.append(move := ahead[i, j][1])
        i, j = i + len(move.changes), j + move.written
    return path


def _moves(source: Words, target: Words, i: int, j: int, transform: bool) -> Iterator[_Move]:
    if i < len(source) and j < len(target):
        word, wanted = source[i], target[j]
        if word == wanted:
            yield _Move([[]], 1, 0)
        else:
            # Words that are spelt alike are paired first.
            likeness = LCSseq.normalized_similarity(word, wanted)
            yield _Move([[REPLACE + wanted]], 1, 1.5 - likeness / 2)
        if transform and word != wanted:
            for changes in _spellings(source[i : i + _MOST_MERGED], wanted):
                yield _Move(changes, 1, _NEARLY_FREE * sum(map(len, changes)))
            parts = tags.hyphenated_parts(word)
            if list(target[j : j + len(parts)]) == parts:
                yield _Move([[SPLIT]], len(parts), _NEARLY_FREE)
    if i < len(source):
        yield _Move([[DELETE]], 0, 1)
    if j < len(target):
        yield _Move([], 1, 1)


def _spellings(words: Words, wanted: str) -> Iterator[Changes]:
    """Each way in which g-transformations make one word of the first few `words`."""
    forms: dict[str, list[str]] = {words[0]: []}
    for tag, form in tags.variants(words[0]).items():
        forms.setdefault(form, [tag])
    for form, change in forms.items():
        if form == wanted:
            yield [change]
        elif words[1:] and wanted.startswith(form):
            for merge, joint in MERGES.items():
                if wanted.startswith(form + joint):
                    for rest in _spellings(words[1:], wanted[len(form + joint) :]):
                        yield [[*change, merge], *rest]

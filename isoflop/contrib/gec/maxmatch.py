"""MaxMatch (Dahlmeier and Ng 2012), the scorer of CoNLL-2014.

A hypothesis is text, not edits. Of all the ways to read it as edits of the source, the one that
agrees most with the annotator is scored.

As in the official script, an edit is not matched if it keeps more than two words or is no shortest
way to its result. That marks down 1% of the annotators' own edits.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Words = tuple[str, ...]
Node = tuple[int, int]  # So many words of the source and of the hypothesis are behind it.
# From each node: where one step leads, and whether it keeps a word.
Lattice = dict[Node, set[tuple[Node, bool]]]

_MOST_UNCHANGED = 2  # Within one edit.
_BETA_SQUARED = 0.25
_CLOSED = -1


class Edit(NamedTuple):
    """The words from `start` up to `stop` become any one of the `corrections`."""

    start: int
    stop: int
    corrections: tuple[str, ...]


Annotation = tuple[Edit, ...]


class EditCounts(NamedTuple):
    """Of edits. Where there is none to divide by, nothing was wrong or missed."""

    right: int = 0
    proposed: int = 0
    gold: int = 0

    def plus(self, other: "EditCounts") -> "EditCounts":
        return EditCounts(*map(sum, zip(self, other, strict=True)))

    @property
    def precision(self) -> float:
        return 100 * self.right / self.proposed if self.proposed else 100.0

    @property
    def recall(self) -> float:
        return 100 * self.right / self.gold if self.gold else 100.0

    @property
    def weight(self) -> float:
        return self.proposed + _BETA_SQUARED * self.gold

    @property
    def f05(self) -> float:
        return 100 * (1 + _BETA_SQUARED) * self.right / self.weight if self.weight else 100.0


def corrected(source: Words, annotation: Annotation) -> Words:
    """By each edit's first correction."""
    words: list[str] = []
    done = 0
    for start, stop, corrections in _compatible(annotation):
        words += [*source[done:start], *corrections[0].split()]
        done = stop
    return (*words, *source[done:])


def _compatible(annotation: Annotation) -> list[Edit]:
    """In order, without those that overlap an earlier one."""
    edits: list[Edit] = []
    for edit in sorted(annotation, key=lambda edit: edit[:2]):
        edits += [edit] * (not edits or edit.start >= edits[-1].stop)
    return edits


def counts_by_sentence(
    sources: Sequence[Words],
    annotations: Sequence[tuple[Annotation, ...]],
    hypotheses: Sequence[Words],
) -> Iterator[EditCounts]:
    """Each sentence is held against the annotator who gives the best F0.5 so far."""
    total = EditCounts()
    for sentence in zip(sources, annotations, hypotheses, strict=True):
        ranked = [(total.plus(counts), counts) for counts in _against_each(*sentence)]
        total, chosen = max(ranked, key=lambda pair: (pair[0].f05, pair[0].right, -pair[0].weight))
        yield chosen


@functools.lru_cache(maxsize=2**16)
def _against_each(
    source: Words, annotations: tuple[Annotation, ...], hypothesis: Words
) -> list[EditCounts]:
    if source == hypothesis:
        return [EditCounts(0, 0, len(gold)) for gold in annotations]
    lattice: Lattice = collections.defaultdict(set)
    for replacing in (1, 2):
        for node, step in _shortest_steps(source, hypothesis, replacing):
            lattice[node].add(step)
    return [_best_reading(source, hypothesis, lattice, gold) for gold in annotations]


def _shortest_steps(
    source: Words, hypothesis: Words, replacing: int
) -> Iterator[tuple[Node, tuple[Node, bool]]]:
    """The steps of every path of least Levenshtein distance."""
    distance = [list(range(len(hypothesis) + 1))]
    for i, word in enumerate(source, start=1):
        above, row = distance[-1], [i]
        for j, other in enumerate(hypothesis):
            row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + replacing * (word != other)))
        distance.append(row)
    left = [(len(source), len(hypothesis))]
    seen = set(left)
    while left:
        i, j = node = left.pop()
        same = i > 0 and j > 0 and source[i - 1] == hypothesis[j - 1]
        for a, b, cost in ((i - 1, j, 1), (i, j - 1, 1), (i - 1, j - 1, replacing * (not same))):
            if min(a, b) >= 0 and distance[a][b] + cost == distance[i][j]:
                yield (a, b), (node, cost == 0)
                left += [(a, b)] * ((a, b) not in seen)
                seen.add((a, b))


def _best_reading(
    source: Words, hypothesis: Words, lattice: Lattice, gold: Annotation
) -> EditCounts:
    """The most gold edits; then the fewest other steps; then the fewest edits.

    A state is the number of words that the open edit has kept, and the last gold insertion that
    was matched at this place in the source, so that none is matched twice.
    """
    end = len(source), len(hypothesis)
    best: dict[Node, dict[tuple[int, int], tuple[int, int, int]]] = collections.defaultdict(dict)
    best[0, 0][_CLOSED, -1] = 0, 0, 0

    def offer(node: Node, state: tuple[int, int], cost: tuple[int, int, int]) -> None:
        best[node][state] = min(cost, best[node].get(state, cost))

    for node in sorted(lattice.keys() - {end}):
        matches = list(_matches(source, hypothesis, lattice, gold, node))
        for (kept, used), (missed, steps, edits) in best[node].items():
            for number, after in matches:
                if after[0] > node[0] or number > used:
                    state = _CLOSED, number if after[0] == node[0] else -1
                    offer(after, state, (missed - 1, steps, edits + 1))
            for after, keeps in lattice[node]:
                still = used if after[0] == node[0] else -1
                if not keeps:
                    offer(after, (0, still), (missed, steps + 1, edits + 1))
                    if kept != _CLOSED:
                        offer(after, (kept, still), (missed, steps + 1, edits))
                else:
                    more = kept + 1 if _CLOSED < kept < _MOST_UNCHANGED else _CLOSED
                    offer(after, (more, still), (missed, steps + 1, edits))
    missed, _, edits = min(best[end].values())
    return EditCounts(-missed, edits, len(gold))


def _matches(
    source: Words, hypothesis: Words, lattice: Lattice, gold: Annotation, node: Node
) -> Iterator[tuple[int, Node]]:
    """The gold edits that the hypothesis makes from this node, and where each leads."""
    i, j = node
    for number, edit in enumerate(gold):
        for words in (tuple(text.split()) for text in edit.corrections if edit.start == i):
            after = edit.stop, j + len(words)
            made = words == hypothesis[j : after[1]] and words != source[i : edit.stop]
            if made and _is_one_edit(lattice, node, after):
                yield number, after


def _is_one_edit(lattice: Lattice, start: Node, stop: Node) -> bool:
    kept = {start: 0}
    for node in itertools.product(range(start[0], stop[0] + 1), range(start[1], stop[1] + 1)):
        for after, keeps in lattice.get(node, ()) if node in kept else ():
            kept[after] = min(kept[node] + keeps, kept.get(after, _MOST_UNCHANGED + 1))
    return kept.get(stop, _MOST_UNCHANGED + 1) <= _MOST_UNCHANGED

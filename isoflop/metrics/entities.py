"""Named entities: the spans that tags mark, and precision, recall and F1 over them."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from isoflop.metrics.metric import Metric, Units

OUTSIDE = "O"

# BILOU says L and U where BIOES says E and S, and BMES says M for I.
_TAG = re.compile(r"([BIESLUM])(?:-(.+))?")
_CONTINUES, _STAYS_OPEN = "IMEL", "BIM"


class Entity(NamedTuple):
    """The words from `start` up to `stop`, counted from 0."""

    type: str
    start: int
    stop: int


def is_entity_tag(tag: str) -> bool:
    return tag == OUTSIDE or bool(_TAG.fullmatch(tag))


def marks_entities(tags: Collection[str]) -> bool:
    """Whether a tag set is BIO, IOB1, BIOES or the like, and not plain, as parts of speech are."""
    return all(map(is_entity_tag, tags)) and any(tag[0] in "BI" or tag[1:] for tag in tags)


def entity_types(tags: Collection[str]) -> set[str]:
    return {entity.type for entity in entities_in(list(tags))}


def entities_in(tags: Sequence[str]) -> list[Entity]:
    """Returns a sentence's entities by conlleval's rule, which is seqeval's default.

    An I that continues nothing starts an entity, so IOB1 and a model's ill-formed output are read
    too. What is no tag is outside.

        entities_in(["B-PER", "I-PER", "O", "I-LOC"])  # [("PER", 0, 2), ("LOC", 3, 4)]
    """
    found: list[Entity] = []
    open_type = None
    for place, tag in enumerate(tags):
        if not (parts := _TAG.fullmatch(tag)):
            open_type = None
            continue
        prefix, name = parts[1], parts[2] or ""
        start = found.pop().start if prefix in _CONTINUES and name == open_type else place
        found.append(Entity(name, start, place + 1))
        open_type = name if prefix in _STAYS_OPEN else None
    return found


def _counts(
    targets: Sequence[Sequence[str]], predictions: Sequence[Sequence[str]]
) -> list[tuple[int, int, int]]:
    """For each sentence: how many entities are right, were predicted, and were to be found."""
    pairs = zip(map(entities_in, targets), map(entities_in, predictions), strict=True)
    return [(len({*true} & {*guessed}), len(guessed), len(true)) for true, guessed in pairs]


def _share_right(of_predicted: float) -> Metric:
    """The right entities, over a weighted mean of the predicted and the true ones."""

    def total(counts: Units) -> float:
        right, predicted, true = counts.sum(axis=0)
        return right and 100 * right / (of_predicted * predicted + (1 - of_predicted) * true)

    return Metric(_counts, total)


ENTITY_METRICS = {"f1": _share_right(0.5), "precision": _share_right(1), "recall": _share_right(0)}

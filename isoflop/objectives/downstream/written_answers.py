"""What generated text means as the answer to a task."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from isoflop.data.vocabulary import Vocabulary
from isoflop.metrics.labels import Grouped
from isoflop.objectives.respelling import respelt

_UNREADABLE_NUMBER = -1.0
# The words that T5 passes over when it compares a referent with WSC's.
_DETERMINERS = frozenset({
    "a", "an", "the", "this", "that", "these", "those", "my", "your", "his", "her", "our", "their",
    "whose", "which", "each", "every", "few", "many", "much", "some",
})  # fmt: skip


def target_of(reference: Mapping[str, Any], written: bool) -> Any:
    """What the metrics hold a head's prediction against, or a `written` one."""
    target = reference.get("written_target" if written else "target", reference["target"])
    return Grouped(target, reference["group"]) if "group" in reference else target


def answer_of(
    text: str,
    reference: Mapping[str, Any],
    kind: str,
    labels: Sequence[str],
    vocabulary: Vocabulary,
) -> Any:
    """Text that names no label is returned as it is, and so counts as wrong."""
    if "referent" in reference:
        return _names_the_referent(text, reference["referent"])
    if kind == "correction":
        return " ".join(respelt(text, reference["target"]["source"].split(), vocabulary))
    if kind == "regression":
        try:
            return number if math.isfinite(number := float(text)) else _UNREADABLE_NUMBER
        except ValueError:
            return _UNREADABLE_NUMBER
    if text == reference.get("no_answer"):
        return ""
    names = tuple(reference.get("choices") or labels)
    return _by_spelling(names, vocabulary).get(text, text)


@functools.lru_cache(maxsize=16)
def _by_spelling(names: Sequence[str], vocabulary: Vocabulary) -> dict[str, str]:
    """Tokenising may respell a name, as it does "…", or "True" in an uncased vocabulary."""
    return dict(zip(map(vocabulary.decode, vocabulary.encode(names)), names, strict=True))


def _names_the_referent(text: str, referent: str) -> str:
    """Either's words must be among the other's, and both or neither be possessive."""
    ours, theirs = (set(t.strip().lower().split(" ")) - _DETERMINERS for t in (text, referent))
    if not any(ours):
        return text
    same_case = ("'" in text) == ("'" in referent)
    return str(same_case and (ours <= theirs or theirs <= ours))

"""What the tags in a user's files mean: entities in some spelling, or plain tags."""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from isoflop.errors import UserError
from isoflop.metrics.entities import OUTSIDE, is_entity_tag, marks_entities

_NO_TAG = re.compile(r"_?|-\d+")  # CoNLL-U's blank, and Hugging Face's −1 and −100.
_PREFIXED = re.compile(r"(?i)(?P<prefix>[BIESLUM])(?:[-_](?P<type>.+))?")
_SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<prefix>[BIESLUM])")
_BARE = re.compile(r"(?P<prefix>)(?P<type>.+)")


class Sentence(NamedTuple):
    """Words and their tags as they are written, and the line or row where they start."""

    number: int
    words: tuple[str, ...]
    tags: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class TagSet:
    """How to read tags.

    Attributes:
        labels: the tags that a head can give, with "O" first if they mark entities.
        form: how an entity's tag is written, or None for plain tags.
        names: where tags are stored as numbers, their names.
        spellings: of each type or plain tag, the commonest, by its `_key`.
        outside: what is written for "O".
    """

    labels: tuple[str, ...] = ()
    form: re.Pattern[str] | None = None
    names: Sequence[str] = ()
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    outside: str = OUTSIDE

    @classmethod
    def of(cls, written: Mapping[str, int], names: Sequence[str], file: object) -> Self:
        """Works it out from how often each tag is `written` in the training set."""
        counts = collections.Counter(dict.fromkeys(names, 0))
        for tag, count in written.items():
            counts[_named(tag, names)] += count
        found = [tag for tag, _ in counts.most_common() if not _NO_TAG.fullmatch(tag)]
        if not found:
            raise UserError(f"{file} has no tags.")
        if all(tag.isdigit() for tag in found):
            raise UserError(
                f"The tags in {file} are numbers, and nothing in the folder names them. List the "
                "names from 0 on, as in --gin.Columns.names=\"['O', 'B-PER', 'I-PER']\"."
            )
        form = entity_form(counts)
        outside = "_" if form and "_" in counts and not {"O", "o"} & {*found} else OUTSIDE
        parts = [match["type"] for match in map(form.fullmatch, found) if match] if form else found
        spellings = {_key(part, form): part for part in reversed(parts) if part}
        tags = cls((), form, names, spellings, outside)
        spelt = (tag for tag in map(tags._spelt, found) if is_entity_tag(tag) or not form)
        labels = sorted({*spelt, *[OUTSIDE] * bool(form)}, key=_order if form else str)
        listed = [tags._spelt(name) for name in names]  # A published order is kept.
        return dataclasses.replace(
            tags, labels=tuple(listed if sorted(listed) == sorted(labels) else labels)
        )

    def read(self, written: str) -> str | None:
        """Returns a tag, which may be none of `labels`, or None where a word has no tag.

        Raises:
            ValueError: with what is wrong, if it can be no tag of this set.
        """
        name = _named(written, self.names)
        if name != self.outside and _NO_TAG.fullmatch(name):
            return None
        if self.names and name.isdigit() and name not in self.names:
            raise ValueError("a tag's number that has no name")
        if not is_entity_tag(tag := self._spelt(name)) and self.form:
            raise ValueError("a tag that is not O, B-TYPE, I-TYPE or the like")
        return tag

    def _spelt(self, name: str) -> str:
        if not self.form:
            return self.spellings.get(_key(name, None), name)
        if name.upper() == self.outside:
            return OUTSIDE
        if not (parts := self.form.fullmatch(name)):
            return name
        prefix, kind = parts["prefix"].upper() or "I", parts["type"]
        return f"{prefix}-{self.spellings.get(_key(kind, self.form), kind)}" if kind else prefix


def are_entity_tags(written: Collection[str]) -> bool:
    """Whether they can be nothing else: all are O or like B-PER, and there are both."""
    typed = [tag for tag in written if re.fullmatch(r"(?i)[BIESLU]-\S+", tag)]
    return 0 < len(typed) == len(written) - 1 and not {"O", "o"}.isdisjoint(written)


def entity_form(counts: Mapping[str, int]) -> re.Pattern[str] | None:
    """Returns how tags with these counts write entities (B-PER, PER-B or PER), if they do."""
    tags = [tag for tag in counts if tag.upper() != OUTSIDE and not _NO_TAG.fullmatch(tag)]
    for form in (_PREFIXED, _SUFFIXED):
        found = [match for match in map(form.fullmatch, tags) if match]
        usual = {match["prefix"].upper() + "-X" * bool(match["type"]) for match in found}
        by_count = 2 * sum(counts[match[0]] for match in found) > sum(counts[tag] for tag in tags)
        if any(match["type"] for match in found):
            often = 4 * counts.get(OUTSIDE, 0) > sum(counts.values())
            prevails = (
                by_count or (often and bool({"B-X", "I-X"} & usual)) or 2 * len(found) >= len(tags)
            )
        else:  # Single letters may be anything, such as grades.
            prevails = len(found) == len(tags) or (by_count and OUTSIDE in counts)
        if prevails and marks_entities(usual):
            return form
    return _BARE if tags and 2 * counts.get(OUTSIDE, 0) > sum(counts.values()) else None


def _named(tag: str, names: Sequence[str]) -> str:
    return names[int(tag)] if tag.isdecimal() and int(tag) < len(names) else tag


def _key(name: str, form: re.Pattern[str] | None) -> str:
    """Letter case counts only in plain tags that are codes, such as "Vs" and "VS"."""
    return name.casefold() if form or (len(name) > 2 and name.isalpha()) else name


def _order(tag: str) -> tuple[bool, str, str]:
    return tag != OUTSIDE, tag[2:], tag

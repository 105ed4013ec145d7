"""A page on its way through the rules, with a record of what each removed."""

import hashlib
from typing import NamedTuple

_SAMPLE_CHARACTERS = 160


class Removal(NamedTuple):
    """What one rule removed. `shortened` counts lines that it changed and did not drop."""

    rule: str
    pages: int
    lines: int
    shortened: int
    sample: str

    @classmethod
    def of(
        cls, rule: str, sample: str, pages: int = 0, lines: int = 0, shortened: int = 0
    ) -> "Removal":
        return cls(rule, pages, lines, shortened, sample[:_SAMPLE_CHARACTERS])


class Page(NamedTuple):
    """A page that has been dropped has no text, and rules pass it on as it is."""

    text: str
    url: str = ""
    timestamp: str = ""
    removals: tuple[Removal, ...] = ()

    @property
    def lines(self) -> list[str]:
        return self.text.split("\n") if self.text else []

    def reduced(self, lines: list[str], *removals: Removal) -> "Page":
        return Page("\n".join(lines), self.url, self.timestamp, self.removals + removals)

    def dropped(self, rule: str, sample: str = "") -> "Page":
        return self.reduced(
            [], Removal.of(rule, sample or self.text, pages=1, lines=len(self.lines))
        )

    def dropped_before_cleaning(self, rule: str) -> "Page":
        """Counts the whole page as dropped by `rule`, in place of any earlier removals."""
        lines = len(self.lines) + sum(removal.lines for removal in self.removals)
        removal = Removal.of(rule, self.text or self.removals[-1].sample, pages=1, lines=lines)
        return Page("", self.url, self.timestamp, (removal,))


def md5(text: str) -> bytes:
    """The released builder's hash. It decides which copy stays and which pages are held out."""
    return hashlib.md5(text.encode(), usedforsecurity=False).digest()

"""A page on its way through the rules, with an account of what each took from it."""

import hashlib
from typing import NamedTuple

_SAMPLE_CHARACTERS = 160


class Loss(NamedTuple):
    """What one rule took. `shortened` counts lines that it changed and did not drop."""

    rule: str
    pages: int
    lines: int
    shortened: int
    sample: str

    @classmethod
    def of(
        cls, rule: str, sample: str, pages: int = 0, lines: int = 0, shortened: int = 0
    ) -> "Loss":
        return cls(rule, pages, lines, shortened, sample[:_SAMPLE_CHARACTERS])


class Page(NamedTuple):
    """A page that has been dropped has no text, and rules pass it on as it is."""

    text: str
    url: str = ""
    timestamp: str = ""
    losses: tuple[Loss, ...] = ()

    @property
    def lines(self) -> list[str]:
        return self.text.split("\n") if self.text else []

    def reduced(self, lines: list[str], *losses: Loss) -> "Page":
        return Page("\n".join(lines), self.url, self.timestamp, self.losses + losses)

    def dropped(self, rule: str, sample: str = "") -> "Page":
        return self.reduced([], Loss.of(rule, sample or self.text, pages=1, lines=len(self.lines)))

    def dropped_before_cleaning(self, rule: str) -> "Page":
        """Charges the whole page to `rule`, as if no other had seen it."""
        lines = len(self.lines) + sum(loss.lines for loss in self.losses)
        loss = Loss.of(rule, self.text or self.losses[-1].sample, pages=1, lines=lines)
        return Page("", self.url, self.timestamp, (loss,))


def md5(text: str) -> bytes:
    """The released builder's hash. It decides which copy stays and which pages are held out."""
    return hashlib.md5(text.encode(), usedforsecurity=False).digest()

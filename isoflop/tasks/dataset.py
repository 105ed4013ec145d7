"""A data set: text and labels, before any vocabulary."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from isoflop.errors import UserError
from isoflop.settings import Settings
from isoflop.tasks.text_files import Notes

Kind = Literal["corpus", "classification", "tagging"]


class Example(NamedTuple):
    """A corpus has one text and no labels; classification one or two texts and one label;
    tagging has words as texts, each with a label or None where it is not scored."""

    texts: tuple[str, ...]
    labels: tuple[str | None, ...] = ()


@dataclasses.dataclass(frozen=True)
class Declaration(Settings):
    """What a data set is. It gives T5's text and the encoder's segments alike.

    Attributes:
        prefix: T5's inputs start with it.
        fields: the names that T5's inputs give the texts.
        metrics: the first is the primary one.
        remark: what a reader of its scores must know. A study prints it with its results.
    """

    name: str
    kind: Kind
    labels: tuple[str, ...] = ()
    prefix: str = ""
    fields: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ("accuracy",)
    remark: str = ""

    def as_text(self, example: Example) -> dict[str, str]:
        """For example {"inputs": "sst2 sentence: a warm film", "targets": "positive"}."""
        if self.kind == "corpus":
            return {"targets": example.texts[0]}
        texts = (" ".join(example.texts),) if self.kind == "tagging" else example.texts
        if self.fields:
            texts = tuple(f"{name}: {text}" for name, text in zip(self.fields, texts, strict=True))
        return {
            "inputs": " ".join(filter(None, (self.prefix, *texts))),
            "targets": " ".join(label or "_" for label in example.labels),
        }


class Dataset(abc.ABC):
    """A declaration and a way to read its examples."""

    declaration: Declaration
    splits: tuple[str, ...] = ("train", "validation")

    @abc.abstractmethod
    def read(self, split: str, notes: Notes) -> Iterator[Example]: ...

    @abc.abstractmethod
    def source_fingerprint(self, split: str) -> str:
        """Changes whenever `read` would give other examples."""

    def parts(self, split: str) -> Sequence["Dataset"]:
        """Data sets that other processes can read, and whose examples in turn are this one's."""
        return [self]

    def require_split(self, split: str) -> None:
        if split not in self.splits:
            raise UserError(
                f"{self.declaration.name} has no split {split!r}. It has {', '.join(self.splits)}."
            )

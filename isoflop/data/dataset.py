"""A data set: text and labels, before any vocabulary."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.settings import Settings

CORPUS = "corpus"  # Stands in the place of a kind, for text without labels.

Kind = Literal[
    "corpus", "classification", "regression", "tagging", "multiple_choice", "span", "generation",
    "correction",
]  # fmt: skip


class Example(NamedTuple):
    """By kind, `texts` and `labels` are:

        corpus           a document                 nothing
        classification   one or two texts           a label
        regression       one or two texts           a number
        tagging          words                      a label for each, or None if it is not scored
        multiple_choice  a text, then the choices   the names of the right ones
        span             a question and a context   the answers, which may be none
        generation       one or two texts           the text to write
        correction       a tokenised sentence       its correction; "target" has all annotators'

    Where a test set withholds the label, it is None.

    Attributes:
        written: T5's inputs and targets, where the declaration's rule would not give them.
        tokens: the same as ids, from a Task that keeps no text.
        sentinels: "<extra_id_0>" and the like in its text are sentinels, as in a seqio Task.
        teaches_text: if False, T5's targets are not the right answer, and are not trained on.
        answer_start: where in the context the first answer begins.
        about: what scoring and submissions need: "id", "group", "choices" and so on.
    """

    texts: tuple[str, ...]
    labels: tuple[str | None, ...] = ()
    written: tuple[str, str] | None = None
    tokens: tuple[list[int], list[int]] | None = None
    teaches_text: bool = True
    answer_start: int = 0
    about: Mapping[str, Any] = {}
    sentinels: bool = False


@dataclasses.dataclass(frozen=True)
class Declaration(Settings):
    """What a data set is. It gives T5's text and the encoder's segments alike.

    Attributes:
        labels: their names, or for multiple choice the usual names of the choices.
        prefix: T5's inputs start with it.
        fields: the names that T5's inputs give the texts.
        metrics: the first is the primary one.
        remark: what a reader of its scores must know. A study prints it with its results.
        sizes: the official number of examples in each split.
        symmetric: the two texts of a pair may change places.
        rounding: T5's targets round a number to a multiple of this.
    """

    name: str
    kind: Kind
    labels: tuple[str, ...] = ()
    prefix: str = ""
    fields: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ("accuracy",)
    remark: str = ""
    sizes: dict[str, int] | None = None
    symmetric: bool = False
    rounding: float | None = None

    @property
    def is_corpus(self) -> bool:
        return self.kind == CORPUS

    @functools.cached_property
    def label_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.labels)}

    def text_of(self, example: Example) -> tuple[str, str]:
        """For example "sst2 sentence: a warm film" and "positive"."""
        if example.written:
            return example.written
        texts = (" ".join(example.texts),) if self.kind == "tagging" else example.texts
        inputs = labelled(self.prefix, dict(zip(self.fields, texts, strict=False)), texts)
        if self.kind == "tagging":
            return inputs, " ".join(label or "_" for label in example.labels)
        target = next(iter(example.labels), None) or ""
        if self.kind == "regression" and target:
            steps = 1 / self.rounding if self.rounding else None
            target = f"{round(float(target) * steps) / steps:.1f}" if steps else target
        return inputs, target

    def reference_of(self, example: Example) -> dict[str, Any]:
        given = [label for label in example.labels if label is not None]
        target: Any
        if self.kind in ("tagging", "span") or (given and "choices" in example.about):
            target = given
        elif self.kind == "regression":
            target = float(given[0]) if given else None
        else:
            target = given[0] if given else None
        needed: dict[str, Any] = {"choices": self.labels} if self.kind == "multiple_choice" else {}
        needed |= {"context": example.texts[1]} if self.kind == "span" else {}
        return {"target": target, **needed, **example.about}


def labelled(prefix: str, named: Mapping[str, str], unnamed: Sequence[str] = ()) -> str:
    """T5's "prefix name: text name: text"."""
    parts = [f"{name}: {text}" for name, text in named.items()] or unnamed
    return " ".join([prefix, *parts] if prefix else parts)


class Dataset(abc.ABC):
    """A declaration and a way to read its examples."""

    about = ""
    declaration: Declaration
    splits: tuple[str, ...] = ("train", "validation")

    @abc.abstractmethod
    def read(self, split: str, notes: ReadWarnings) -> Iterator[Example]: ...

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

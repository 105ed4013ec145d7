"""A new kind of task, in which a text has any number of labels, and a task of that kind."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from isoflop import extend
from isoflop.extend.data import Dataset, Declaration, Example, Metric, ReadWarnings, Vocabulary
from isoflop.extend.kinds import Head, HeadContext, Kind, PooledHead, Record, text_fields
from isoflop.models import KeyStream, Transformer
from isoflop.objectives import Batch, Outcome, binary_cross_entropy


class MultiLabelKind(Kind):
    name = "multi_label"
    as_text = False

    def record(self, task: Declaration, example: Example, vocabulary: Vocabulary) -> Record:
        """One integer holds up to 31 labels, as its bits."""
        bits = sum(1 << task.label_numbers[label] for label in example.known_labels)
        return text_fields(example, vocabulary) | {"labels": [bits]}

    def reference(self, task: Declaration, example: Example) -> dict[str, Any]:
        return {"target": example.known_labels}

    def head(self, context: HeadContext) -> Head:
        return MultiLabel(labels=context.store.about["labels"], **context.common)

    def metrics(self, labels: Sequence[str]) -> Mapping[str, Metric]:
        return {"exact": Metric(_same_labels)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiLabel(PooledHead):
    kind = MultiLabelKind.name

    labels: tuple[str, ...]

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch labels"]:
        return self.outputs(len(self.labels), model, batch)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        has = (batch["labels"][:, None] >> jnp.arange(len(self.labels))) % 2 == 1
        counted = jnp.broadcast_to(batch["length"][:, None] > 0, has.shape)
        return Outcome(
            {"label_loss": binary_cross_entropy(self.logits(model, batch), has, counted)}
        )

    def read(self, rows: Sequence[Any], reference: Any, vocabulary: Vocabulary) -> list[str]:
        return [
            name for name, logit in zip(self.labels, rows[0]["logits"], strict=True) if logit > 0
        ]


def _same_labels(targets: Sequence[Any], predictions: Sequence[Any]) -> list[bool]:
    return [set(right) == set(guess) for right, guess in zip(targets, predictions, strict=True)]


class Colours(Dataset):
    about = "Which colours does the text name?"
    declaration = Declaration("colours", "multi_label", ("red", "blue", "pink"), metrics=("exact",))

    def read(self, split: str, warnings: ReadWarnings) -> Iterator[Example]:
        chance = random.Random(split)
        for _ in range(200):
            named = chance.sample(self.declaration.labels, chance.randint(0, 3))
            yield Example((" ".join(["it is", *named]),), tuple(named))

    def source_fingerprint(self, split: str) -> str:
        return "1"  # It must change whenever `read` would give other examples.


extend.register_kind("multi_label", MultiLabelKind)
extend.register_task("colours", Colours)

"""Multiple choice: an example has a text and then its choices. Its labels name the right ones.

The choices' names are the task's labels, or the example's own `about["choices"]`.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from isoflop.data.dataset import Declaration, Example
from isoflop.data.rows.examples import (
    UNLABELLED,
    Fields,
    HeadRows,
    joined_columns,
    padded,
)
from isoflop.data.rows.framing import Framing, Joined
from isoflop.data.store import Record
from isoflop.data.token_ids import TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.metrics import Metric
from isoflop.metrics.labels import (
    any_right,
)
from isoflop.metrics.text import TEXT_METRICS
from isoflop.metrics.trivial import Scorer
from isoflop.models import KeyStream, Transformer, TransformerConfig
from isoflop.models.heads import LabelHead
from isoflop.objectives.base import Batch, Outcome
from isoflop.objectives.downstream.base import PredictedRow, framing_of
from isoflop.objectives.downstream.head import (
    LABEL_HEAD,
    Head,
)
from isoflop.objectives.losses import mean
from isoflop.tasks.kinds.base import (
    HeadContext,
    Kind,
    Reference,
)
from isoflop.tasks.prompts import Prompt

_CHOICES_A_ROW = 8
_MOST_TURNS = 10  # Up to so many choices, chance is exact.


class MultipleChoiceKind(Kind):
    name = "multiple_choice"

    def record(self, task: Declaration, example: Example, vocabulary: Vocabulary) -> Record:
        first, *choices = vocabulary.encode(example.texts)
        names = example.about.get("choices", task.labels)
        return {
            "first": first,
            "choices": list(itertools.chain(*choices)),
            "choice_ends": list(itertools.accumulate(map(len, choices))),
            "labels": [n for n, name in enumerate(names) if name in example.labels],
        }

    def reference(self, task: Declaration, example: Example) -> dict[str, Any]:
        """The target of an example with its own choices is a list, as several may be right."""
        right = example.known_labels
        target = right if right and "choices" in example.about else next(iter(right), None)
        return {"target": target, "choices": task.labels, **example.about}

    def head(self, context: HeadContext) -> Head:
        return MultipleChoice(**context.common)

    def read_text(
        self, text: str, reference: Reference, labels: Sequence[str], vocabulary: Vocabulary
    ) -> Any:
        return super().read_text(text, reference, reference.get("choices") or labels, vocabulary)

    def example_of(self, prompt: Prompt, head: Head) -> Example:
        texts = prompt.require_texts(2, math.inf, "a list of a text and then its choices")
        choices = prompt.record.get("choices") if prompt.example else texts[1:]
        return Example(texts, about={"choices": choices})

    def metrics(self, labels: Sequence[str]) -> Mapping[str, Metric]:
        return TEXT_METRICS | {"accuracy": any_right}

    def trivial_score(self, references: Sequence[Reference], score: Scorer) -> float:
        """Chance: each example takes its choices in turn. A head cannot see where a choice is."""
        choices = [reference["choices"] for reference in references]
        turns = range(min(max(map(len, choices)), _MOST_TURNS))
        guesses = ([its[(n + turn) % len(its)] for n, its in enumerate(choices)] for turn in turns)
        return float(np.mean(list(map(score, guesses))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultipleChoice(Head):
    """Scores the text beside each choice. The loss is that of picking any right one."""

    kind = "multiple_choice"

    def rows(self, store: Fields, model: TransformerConfig, ids: TokenIds) -> HeadRows:
        return choice_rows(store, framing_of(model, ids), self.input_length)

    def logits(self, model: Transformer, batch: Batch) -> Float[Array, "batch choices"]:
        columns = batch["tokens"], batch["choice_length"], batch["segments"]
        flat = (column.reshape(-1, *column.shape[2:]) for column in columns)
        pairs = dict(zip(("tokens", "length", "segments"), flat, strict=True))
        scores = LabelHead(1, name=LABEL_HEAD)(self.pooled(model, pairs))
        return jnp.where(batch["choices"] >= 0, scores.reshape(batch["choices"].shape), -1e9)

    def loss(self, model: Transformer, batch: Batch, random: KeyStream) -> Outcome:
        logits, right = self.logits(model, batch), batch["labels"] > 0
        counted = (batch["length"] > 0) & right.any(axis=1)
        loss = jax.nn.logsumexp(logits, 1) - jax.nn.logsumexp(jnp.where(right, logits, -1e9), 1)
        picked = right[jnp.arange(len(right)), logits.argmax(axis=1)]
        return Outcome(
            losses={"choice_loss": mean(loss, counted)},
            metrics={"choice_accuracy": mean(picked, counted)},
        )

    def read(self, rows: Sequence[PredictedRow], reference: Any, vocabulary: Vocabulary) -> str:
        # A right choice is in every row, so it must not win by coming first, or by coming often.
        scores = np.full(len(reference["choices"]) + 1, -np.inf)
        for row in rows:
            scores[row["choices"]] = row["logits"]
        return reference["choices"][scores[:-1].argmax()]


def choice_rows(store: Fields, framing: Framing, max_length: int) -> HeadRows:
    """A row holds the text paired with each choice. `choices` numbers them, `labels` marks them.

    Many choices take several rows, each of which has a right one to learn from.
    """
    pairs: list[list[Joined]] = []
    choices, right, example_ids, cuts = [], [], [], []
    fields = store["first"], store["choices"], store["choice_ends"], store["labels"]
    for example, (first, tokens, ends, labels) in enumerate(zip(*fields, strict=True)):
        joined = [framing.fit([first, one], max_length) for one in np.split(tokens, ends[:-1])]
        for group in _groups(len(joined), labels.tolist()):
            pairs.append([joined[choice] for choice in group])
            choices.append(group)
            right.append([choice in labels for choice in group])
            example_ids.append(example)
        cuts.append(max(pair.cut for pair in joined))

    slots, nothing = max(map(len, pairs)), Joined([], 0, 0)
    flat = [pair for row in pairs for pair in row + [nothing] * (slots - len(row))]
    columns = {
        name: column.reshape(len(pairs), slots, *column.shape[1:])
        for name, column in joined_columns(flat, framing, max_length).items()
    }
    columns |= {
        "choice_length": columns["length"],
        "length": columns["length"].sum(axis=1, dtype=np.int32),
        "choices": padded(choices, UNLABELLED, slots),
        "labels": padded(right, 0, slots),
    }
    return HeadRows(columns, example_ids, cuts)


def _groups(count: int, right: list[int]) -> Iterator[list[int]]:
    everywhere = right[:1] if count > _CHOICES_A_ROW else []
    others = [choice for choice in range(count) if choice not in everywhere]
    size = _CHOICES_A_ROW - len(everywhere)
    for start in range(0, len(others), size):
        yield sorted(others[start : start + size] + everywhere)

"""The jobs that runs/*.gin describe, and how each becomes a run for the trainer."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from isoflop.data.batching import Mixture, Rows, Windows, most_repeats
from isoflop.data.examples import ExampleRows
from isoflop.data.store import TokenStore
from isoflop.data.token_ids import TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError, suggest
from isoflop.launch import user_code
from isoflop.models import TransformerConfig
from isoflop.objectives import PretrainingObjective
from isoflop.objectives.downstream import DownstreamObjective, LabelText, Probe, TunedHead
from isoflop.objectives.learner import Learner, Params
from isoflop.objectives.no_pretraining import NoPretraining
from isoflop.settings import Settings
from isoflop.tasks.catalog import Catalog, CorpusNames, open_store
from isoflop.training.checkpoints import Checkpoint
from isoflop.training.run import Run, Training

logger = logging.getLogger(__name__)

_MANY_REPEATS = 4

Corpora = Sequence[tuple[TokenStore, float]]  # Each with its weight.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainingJob(Settings):
    """`feature_lengths` is T5X's TASK_FEATURE_LENGTHS."""

    catalog: Catalog
    training: Training
    feature_lengths: dict[str, int]
    model_dir: str = ""

    def check(self) -> None:
        check_feature_lengths(self.feature_lengths)


def check_feature_lengths(lengths: dict[str, int]) -> None:
    if name := min(lengths.keys() - {"inputs", "targets"}, default=None):
        raise UserError(
            f"TASK_FEATURE_LENGTHS has no key {name!r}.{suggest(name, ['inputs', 'targets'])}"
        )
    if lengths.get("inputs", 0) < 4 or lengths.get("targets", 1) < 1:
        raise UserError(
            f"TASK_FEATURE_LENGTHS must be at least {{'inputs': 4, 'targets': 1}}, not {lengths}."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretraining(_TrainingJob):
    """The length of the targets follows from the inputs' and the objective.

    Attributes:
        corpus: paths, folders or globs, or a weight for each. `task` may name a Task instead.
        corpus_tokens: use only the first so many. A mixture's corpora share them by weight.
        join_documents: let rows run on from one document into the next.
        checkpoint: pretraining goes on from its weights, with its architecture and vocabulary.
    """

    model: TransformerConfig | None
    objective: PretrainingObjective
    corpus: CorpusNames | None = None
    task: str | None = None
    corpus_tokens: int | None = None
    join_documents: bool = True
    checkpoint: str | None = None
    dropout_rate: float = 0.0

    def check(self) -> None:
        super().check()
        self.require_positive("corpus_tokens")
        if self.model is None and self.checkpoint is None:
            raise UserError("MODEL is not set. Add a file such as --gin_file=models/tiny.gin.")

    @functools.cached_property
    def start(self) -> Checkpoint | None:
        return None if self.checkpoint is None else Checkpoint.find(self.checkpoint)

    @functools.cached_property
    def architecture(self) -> TransformerConfig:
        if self.start is None:
            assert self.model
            return self.model
        saved = self.start.model
        if self.model is None:
            return dataclasses.replace(saved, dropout_rate=self.dropout_rate)
        if differences := self.model.differences(saved):
            raise UserError(
                f"The model is not that of {self.start.folder}: {'; '.join(differences)}. Leave "
                "the model's gin file out: the checkpoint carries its architecture."
            )
        stored = ("pooler", "relative_bias_scale", "vocabulary_multiple")
        return dataclasses.replace(self.model, **{name: getattr(saved, name) for name in stored})

    @property
    def window(self) -> int:
        return self.objective.window(self.feature_lengths["inputs"])

    def learner(self, ids: TokenIds) -> Learner:
        return Learner(self.architecture, ids, self.objective)

    def open_corpus(self) -> tuple[Corpora, Vocabulary]:
        mixture = self.catalog.mixture(self.task, self.corpus)
        if self.start:
            vocabulary = vocabulary_of(self.start, self.catalog)
        else:
            vocabulary = self.catalog.vocabulary_for(mixture)
        corpora = [(open_store(s, "train", vocabulary, labelled=False), w) for s, w in mixture]
        # In the order of their content, so that what they are called changes no batch.
        return sorted(corpora, key=lambda c: (c[0].fingerprint, c[1])), vocabulary

    def plan(self, corpora: Corpora, vocabulary: Vocabulary) -> Run:
        total = sum(weight for _, weight in corpora)
        shares = [weight / total for _, weight in corpora]
        windows = [self._windows(store, weight / total) for store, weight in corpora]
        data: dict[str, Any] = {
            "tokens": "+".join(store.fingerprint for store, _ in corpora),
            "window": self.window,
            "join_documents": self.join_documents,
        }
        data |= {"shares": shares} if len(corpora) > 1 else {}
        data |= {"corpus_tokens": self.corpus_tokens} if self.corpus_tokens else {}
        return Run(
            learner=self.learner(vocabulary.ids),
            training=self.training,
            rows=Mixture(windows, shares) if len(corpora) > 1 else windows[0],
            vocabulary=vocabulary,
            provenance={
                "data": data,
                "code": user_code.fingerprints(self.model, self.objective, self.training),
                **({"initial_checkpoint": self.start.identity} if self.start else {}),
            },
            start=self.start,
        )

    def _windows(self, store: TokenStore, share: float) -> Windows:
        tokens = store["tokens"]
        wanted = self.corpus_tokens and max(1, round(share * self.corpus_tokens))
        if wanted and wanted > tokens.total:
            raise UserError(
                f"CORPUS_TOKENS asks for {wanted:,} tokens of a corpus that has {tokens.total:,}. "
                "Lower it."
            )
        return Windows(tokens, self.window, self.join_documents, wanted)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTuning(_TrainingJob):
    """The architecture and the vocabulary are the checkpoint's.

    Attributes:
        method: "finetune" trains everything: a decoder to write the label's name, or else a head.
            "probe" trains a linear head on the frozen model.
    """

    task: str = ""
    checkpoint: str = ""
    method: Literal["finetune", "probe"] = "finetune"
    dropout_rate: float = 0.1

    def plan(
        self, store: TokenStore, model: TransformerConfig, vocabulary: Vocabulary, start: Any
    ) -> Run:
        """`start` identifies the pretrained weights, which need not exist yet."""
        rate = self.dropout_rate if self.method == "finetune" else 0
        learner = Learner(model, vocabulary.ids, self._objective(store, model)).with_model(
            dropout_rate=rate
        )
        return Run(
            learner=learner,
            training=self.training,
            rows=example_rows(learner, store),
            vocabulary=vocabulary,
            provenance={
                "data": {"tokens": store.fingerprint},
                "initial_checkpoint": start,
                "code": user_code.fingerprints(self.training),
            },
        )

    def _objective(self, store: TokenStore, model: TransformerConfig) -> DownstreamObjective:
        labels, length = store.about["labels"], self.feature_lengths["inputs"]
        per_word = store.about["kind"] == "tagging"
        if model.positions == "learned":
            length = min(length, model.max_positions)
        if self.method == "probe":
            return Probe(labels, length, per_word)
        if per_word or not model.has_decoder:
            return TunedHead(labels, length, per_word)
        # One token more than the longest name and its EOS would only lengthen wrong answers.
        longest = int(store["targets"].lengths().max()) + 1
        return LabelText(labels, length, self.feature_lengths.get("targets", longest))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation(Settings):
    """A fine-tuned checkpoint is scored on `task`, and a pretrained one on held-out text."""

    catalog: Catalog
    checkpoint: str
    output_dir: str
    task: str | None = None
    corpus: tuple[str, ...] | None = None
    split: str = "validation"
    max_examples: int | None = None
    batch_size: int = 64

    def check(self) -> None:
        self.require_positive("max_examples", "batch_size")


def vocabulary_of(checkpoint: Checkpoint, catalog: Catalog) -> Vocabulary:
    """The checkpoint's vocabulary. Naming another is an error, since ids would change meaning."""
    own = checkpoint.vocabulary
    if catalog.vocabulary and (named := Vocabulary.load(catalog.vocabulary)).model != own.model:
        raise UserError(
            f"VOCABULARY ({catalog.vocabulary}, {named.ids.size:,} ids) is not the vocabulary that "
            f"{checkpoint.folder} was trained with ({own.ids.size:,} ids). Leave VOCABULARY "
            "unset: the checkpoint carries its own."
        )
    return own


def warn_of_repeats(name: str, pretraining: Run) -> None:
    drawn = pretraining.steps * pretraining.training.batch_size
    if (repeats := most_repeats(pretraining.rows, drawn)) > _MANY_REPEATS:
        logger.warning(
            "%s sees the same text %s times, and may learn it by heart. Add text, or lower the "
            "budget.",
            name, f"{repeats:,.1f}",
        )  # fmt: skip


def params_of(checkpoint: Checkpoint, learner: Learner, rows: Rows) -> Params:
    return checkpoint.restore_params(learner.shapes(rows.take(np.zeros(1, np.int64))))


def windows_as_trained(checkpoint: Checkpoint, store: TokenStore) -> Windows:
    cut = checkpoint.about["provenance"].get("data", {})
    if "window" not in cut or isinstance(checkpoint.learner().objective, NoPretraining):
        raise UserError(f"{checkpoint.folder} has no pretraining head to read text with.")
    return Windows(store["tokens"], cut["window"], cut["join_documents"])


@functools.lru_cache(maxsize=64)
def example_rows(learner: Learner, store: TokenStore) -> ExampleRows:
    objective = learner.objective
    assert isinstance(objective, DownstreamObjective)
    rows = objective.rows(store, learner.model, learner.ids)
    if cut := np.count_nonzero(rows.tokens_cut):
        logger.warning(
            "%s (%s): %d of %d examples are cut to %d tokens for the %s. TASK_FEATURE_LENGTHS "
            "sets the length.",
            store.about["name"], store.about["split"], cut, len(store),
            objective.input_length, learner.model.summary(),
        )  # fmt: skip
    return rows

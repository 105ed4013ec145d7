"""Tasks, mixtures of them and streams, as the rows of a text-to-text run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from isoflop.data.batching import Mixture, Rows
from isoflop.data.rows.examples import ExampleRows
from isoflop.data.rows.named_fields import T5S_FIELDS, FieldNames, Truncation
from isoflop.data.rows.text_to_text import PackedRows, TextRows, Widened
from isoflop.data.rows.windows import Windows
from isoflop.data.store import TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.models import TransformerConfig
from isoflop.objectives import Denoising
from isoflop.objectives.downstream.text_to_text import TextToText
from isoflop.tasks import data_caveats
from isoflop.tasks.catalog import Catalog, Member
from isoflop.tasks.kinds import Kind, kind_named
from isoflop.tasks.kinds.generation import GenerationKind
from isoflop.tasks.mixing import Mixing
from isoflop.tasks.sources import Prepared, Source, open_store, streams
from isoflop.training import user_code


@dataclasses.dataclass(frozen=True)
class MixtureComponent:
    """One task or corpus to train on. `rate` is its own, if it has one."""

    source: Source
    store: TokenStore
    rate: float | None = None

    @property
    def name(self) -> str:
        return self.store.about["name"]

    @property
    def kind(self) -> Kind:
        """Of a task. A corpus has none."""
        return kind_named(self.store.about["kind"])


@dataclasses.dataclass(frozen=True)
class TaskData:
    """Stored parts, or the name of a seqio Task or Mixture to stream, with what identifies it.

    `duplicates` are tasks with the same training set as a part, as MNLI's two tasks have.
    `stores` has each member's training set, in the members' order.
    """

    parts: tuple[MixtureComponent, ...] = ()
    streamed: tuple[str, Mapping[str, Any]] | None = None
    duplicates: tuple[MixtureComponent, ...] = ()
    cached: bool = False  # The stream comes from seqio's cache.
    stores: tuple[TokenStore, ...] = ()

    @classmethod
    def open(
        cls, catalog: Catalog, members: Sequence[Member], vocabulary: Vocabulary
    ) -> "TaskData":
        if not any(streams(member.source) for member in members):
            parts: dict[str, MixtureComponent] = {}
            duplicates = []
            stores = tuple(open_store(member.source, "train", vocabulary) for member in members)
            for member, store in zip(members, stores, strict=True):
                part = MixtureComponent(member.source, store, member.rate)
                if (first := parts.setdefault(part.store.fingerprint, part)) is not part:
                    together = first.rate and member.rate and first.rate + member.rate
                    parts[part.store.fingerprint] = dataclasses.replace(first, rate=together)
                    duplicates.append(part)
            return cls(tuple(parts.values()), duplicates=tuple(duplicates), stores=stores)
        names = {member.named_by for member in members}
        if len(names) > 1 or any(not hasattr(member.source, "task") for member in members):
            raise UserError(
                "A seqio Task that makes its own tokens mixes only in a seqio Mixture. Add one."
            )
        sources: list[Any] = [member.source for member in members]
        for source in sources:
            source.require_vocabulary(vocabulary)
        identity = {
            "first_examples": [source.source_fingerprint("train") for source in sources],
            "rates": [member.rate for member in members],
            "code": user_code.fingerprints(modules=catalog.modules or ()),
        }
        return cls(streamed=(names.pop(), identity), cached=any(s.cached for s in sources))


def target_length(stores: Sequence[TokenStore], given: int | None) -> int:
    """Returns the `given` length, or else the longest target's. A label is never truncated."""
    needed = []
    for store in stores:
        longest = int(store["targets"].lengths().max()) + 1
        most = kind_named(store.about["kind"]).longest_answer
        if given and most is None and longest > given:
            raise UserError(
                f"A label of {store.about['name']} takes {longest} tokens, and "
                f"TASK_FEATURE_LENGTHS allows targets of {given}. Raise it."
            )
        needed.append(min(longest, most or longest))
    return given or max(needed, default=GenerationKind.longest_answer)


def own_field_names(source: Source, store: TokenStore) -> tuple[FieldNames, ...]:
    """Returns the names of a task's fields as `TextToText` takes them: none, if they are T5's."""
    if isinstance(source, Prepared):
        names = tuple(store.about.get("fields", ()))
    else:
        names = source.declaration.fields
    return (names,) if len(names) > 1 and names not in T5S_FIELDS else ()


def fitted(objective: TextToText, model: TransformerConfig) -> TextToText:
    """Returns the objective with its lengths cut to fit the model's learned positions."""
    if model.positions != "learned":
        return objective
    room = model.max_positions
    targets = min(objective.target_length, room if model.has_encoder else room // 2)
    inputs = min(objective.input_length, room if model.has_encoder else room - targets)
    return dataclasses.replace(objective, input_length=inputs, target_length=targets)


def text_run(
    data: TaskData,
    model: TransformerConfig,
    vocabulary: Vocabulary,
    lengths: Mapping[str, int],
    mixing: Mixing,
    packing: bool,
    corruption: Denoising,
    held_out: Mapping[str, np.ndarray] | None = None,
    truncation: Truncation = "longest_field",
) -> tuple[TextToText, Rows, dict[str, Any]]:
    """Returns the objective, its rows, and their part of the run's key.

    `held_out` marks, for each task, the examples to leave out.

    The loss has `corruption`'s z-loss and label smoothing, with or without a corpus to corrupt.
    """
    if packing and not model.has_encoder:
        raise UserError("PACKING needs an encoder-decoder.")
    for part in data.parts:
        if not (part.store.is_corpus or part.kind.as_text):
            raise UserError(f"{part.name} needs a head, so it cannot be learned as text.")
    labelled = [part.store for part in data.parts if not part.store.is_corpus]
    targets = target_length(labelled, lengths.get("targets"))
    has_corpus = len(labelled) < len(data.parts)
    if has_corpus and corruption.columns:
        raise UserError("A corpus among labelled tasks cannot be corrupted by whole words.")
    truncation = "end" if data.streamed else truncation  # seqio cuts what it streams.
    names = [n for part in data.parts for n in own_field_names(part.source, part.store)]
    objective = TextToText(
        input_length=lengths["inputs"],
        target_length=targets,
        z_loss=corruption.z_loss,
        label_smoothing=corruption.label_smoothing,
        corruption=corruption if has_corpus else None,
        truncation=truncation,
        field_names=() if truncation == "end" else tuple(dict.fromkeys(names)),
    )
    objective = fitted(objective, model)
    if data.streamed:
        from isoflop.tasks.seqio.stream import SeqioStream

        name, identity = data.streamed
        sizes = {"inputs": objective.input_length, "targets": objective.target_length}
        stream = SeqioStream(name, sizes, packing, data.cached)
        return objective, stream, {**identity, "packing": packing}

    window = corruption.window(objective.input_length) if has_corpus else 0
    sources: list[Rows] = []
    weights = []
    for part in data.parts:
        rows: Rows
        if part.store.is_corpus:
            rows = Windows(part.store["tokens"], window)
            examples = len(rows)
        else:
            whole = objective.rows(part.store, model, vocabulary.ids)
            rows = learnable(whole, part.store, (held_out or {}).get(part.name))
            assert isinstance(rows, TextRows)
            examples = len(rows)
            if packing:
                rows = PackedRows(rows, objective.input_length, objective.target_length)
        sources.append(rows)
        # Rates count examples, and a packed row holds several.
        weights.append((part.rate or mixing.rate_of(examples)) * len(rows) / examples)

    identity = {"tokens": "+".join(part.store.fingerprint for part in data.parts)}
    identity |= {"packing": True} if packing else {}
    if len(sources) == 1 and not has_corpus:
        return objective, sources[0], identity
    spans = corruption.lengths(window)[1] if has_corpus else 0
    inputs, targets = objective.input_length, max(objective.target_length, spans)
    shapes = {
        "tokens": (max(window, inputs),),
        "length": (),
        "targets": (targets,),
        "target_length": (),
    }
    shapes |= {"input_segment_ids": (inputs,), "target_segment_ids": (targets,)} if packing else {}
    mixture = Mixture([Widened(rows, shapes) for rows in sources], weights)
    return objective, mixture, identity | {"shares": mixture.shares.round(12).tolist()}


def learnable(rows: ExampleRows, store: TokenStore, held_out: np.ndarray | None) -> ExampleRows:
    """Returns the rows to train on, and warns of examples that are truncated or left out."""
    for cut in data_caveats.of_cuts(rows, store):
        cut.warn(data_caveats.CUT_ADVICE)
    for lost in data_caveats.of_unlearnable(rows, store):
        lost.warn()
    left = rows.only(~rows.unlearnable if held_out is None else ~(rows.unlearnable | held_out))
    if not len(left):
        raise UserError(f"{store.about['name']} has no example left to train on.")
    return left

"""A user's seqio Task as a data set, with its own preprocessors and metrics."""

import functools
import hashlib
import itertools
import json
import logging
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from isoflop import storage
from isoflop.data.dataset import Dataset, Declaration, Example
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.token_ids import NUM_SENTINELS, sentinel_name
from isoflop.data.tokenizers.imported_pieces import plain_ids
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.metrics import Metric
from isoflop.tasks.seqio import registry
from isoflop.tasks.seqio.tensorflow_imports import seqio
from isoflop.tasks.tables.labels import MOST_LABELS

logger = logging.getLogger(__name__)

# Raise this with any change that makes the same Task give other text examples.
_REVISION = 2
_EXAMPLES_LOOKED_AT = 100
_ANY_LENGTH = {"inputs": 512, "targets": 512}


@functools.cache
def _vocabulary_of(file: str) -> Vocabulary:
    return Vocabulary.of_model(storage.path_of(file).read_bytes())


class SeqioDataset(Dataset):
    """If its tokens are just its text's, it is read as text, and serves any vocabulary.

    With only "targets" it is then a corpus, and with few different targets classification.
    Otherwise its own tokens are used, and `vocabulary` says whose they are.
    """

    def __init__(
        self,
        name: str,
        lengths: dict[str, int] | None = None,
        stream: bool = False,
        cached: bool = False,
    ) -> None:
        self.task, self.lengths = seqio.TaskRegistry.get(name), _ANY_LENGTH | (lengths or {})
        self.splits, self.cached = tuple(self.task.splits), cached
        self._keys = [key for key in ("inputs", "targets") if key in self.task.output_features]
        if "targets" not in self._keys:
            raise UserError(f'The Task {name} needs "targets" among its output_features.')
        self.streams = stream or not self._is_just_text()

    @functools.cached_property
    def declaration(self) -> Declaration:  # type: ignore[override]
        name = self.task.name
        if "inputs" not in self._keys and not self.streams:
            return Declaration(name, "corpus")
        if labels := self._labels():
            return Declaration(name, "classification", labels)
        return Declaration(name, "generation", metrics=("accuracy",))

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        own = self.task.output_features["targets"].vocabulary
        if not isinstance(own, seqio.SentencePieceVocabulary):
            return Vocabulary(plain_ids(own.vocab_size))
        if own.extra_ids > NUM_SENTINELS:  # The model needs a row for each of them.
            return Vocabulary.of_model(own.sp_model)
        return _vocabulary_of(own.sentencepiece_model_file)

    def require_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Its own tokens mean something only to a model that has the same pieces."""
        ours, theirs = Vocabulary.of_model(vocabulary.model).pieces, self.vocabulary.pieces
        same = ours.count == theirs.count and all(
            vocabulary.piece(n) == self.vocabulary.piece(n) for n in range(theirs.count)
        )
        if not same:
            raise UserError(
                f"{self.task.name} makes its own tokens, and its vocabulary is not the model's. "
                "Give its output_features the model's vocabulary.model."
            )

    def read(self, split: str, warnings: ReadWarnings) -> Iterator[Example]:
        declaration = self.declaration
        for number, example in enumerate(self._examples(split), start=1):
            *inputs, target = (self._text(example, key) for key in self._keys)
            if not (self.streams or self._tokens_are_text(example)):
                raise UserError(
                    f"{self.task.name}: the tokens of example {number:,} of the {split} split are "
                    "not just its text's. Set STREAM = True, to use the Task's own tokens."
                )
            sentinels = any(self._names_sentinels(example, key) for key in self._keys)
            if declaration.is_corpus:
                yield Example((target,), sentinels=sentinels)
            elif declaration.labels and target not in declaration.labels and split != "test":
                raise UserError(
                    f"{self.task.name}: the {split} split has the target {target!r}, which the "
                    "training split lacks."
                )
            else:
                known = not declaration.labels or target in declaration.labels
                tokens = (self._ids(example, "inputs"), self._ids(example, "targets"))
                made = Example(
                    tuple(inputs) or ("",), (target if known else None,), sentinels=sentinels
                )
                yield made._replace(tokens=tokens) if self.streams else made

    @functools.cache  # noqa: B019
    def source_fingerprint(self, split: str) -> str:
        """A Task may read anything, so only what it yields can tell whether it changed."""
        if not (self.streams and split == "train"):
            return self._hash(self._examples(split), f"{self.streams} {_REVISION}")
        first, again = (
            self._hash(itertools.islice(self._examples(split), _EXAMPLES_LOOKED_AT), "True")
            for _ in range(2)
        )
        if first == again:
            return first
        logger.warning(
            "%s draws random numbers that no seed controls, so no two runs get the same batches. "
            "Draw them from the seeds of seqio.map_over_dataset(num_seeds=1).",
            self.task.name,
        )
        return f"{self.task.name} is unseeded"

    def own_metrics(self, split: str, examples: Sequence[int]) -> dict[str, Metric]:
        """The Task's metrics of those examples. Predictions are pairs of a text and a score."""
        task, wanted = self.task, set(examples)
        if not (task.predict_metric_fns or task.score_metric_fns):
            return {}
        read = itertools.islice(self._examples(split), max(examples) + 1)
        raw = [example for number, example in enumerate(read) if number in wanted]
        texts = [self._text(example, "targets") for example in raw]
        targets = [
            task.postprocess_fn(t, example=e, is_target=True)
            for t, e in zip(texts, raw, strict=True)
        ]

        def values(pairs: Sequence[tuple[int, Any, float | None]]) -> dict[str, float]:
            places, guesses, scores = map(list, zip(*pairs, strict=True))
            chosen = [targets[place] for place in places]
            found = [function(chosen, guesses) for function in task.predict_metric_fns]
            found += [f(chosen, scores) for f in task.score_metric_fns if None not in scores]
            plain = {name: getattr(v, "value", v) for one in found for name, v in one.items()}
            return {name: float(v) for name, v in plain.items() if isinstance(v, numbers.Real)}

        def units(_: Sequence[Any], predictions: Sequence[tuple[str, float | None]]) -> np.ndarray:
            held = np.empty(len(predictions), object)
            for place, (text, score) in enumerate(predictions):
                guess = task.postprocess_fn(
                    self._own_text(text), example=raw[place], is_target=False
                )
                held[place] = place, guess, score
            return held

        perfect = [(self._our_text(example), 0.0) for example in raw]
        return {
            name: Metric(units, lambda held, name=name: values(held).get(name, np.nan), 50)  # type: ignore[misc]
            for name in values(list(units(texts, perfect)))
        }

    def _hash(self, examples: Iterator[dict[str, Any]], salt: str) -> str:
        content = hashlib.sha256(salt.encode())
        for example in examples:
            seen = [(self._text(example, key), self._ids(example, key)) for key in self._keys]
            content.update(json.dumps(seen).encode())
        return content.hexdigest()

    def _examples(self, split: str, seed: int = 0) -> Iterator[dict[str, Any]]:
        return registry.examples(
            self.task.name, self.lengths, split, seed, self.cached, shuffle=False,
            trim_output_features=False,
        ).as_numpy_iterator()  # fmt: skip

    def _ids(self, example: dict[str, Any], key: str) -> list[int]:
        """Without the EOS, which a row gets when it is cut to length."""
        tokens = example[key].tolist() if key in example else []
        feature = self.task.output_features.get(key)
        return tokens[:-1] if tokens and tokens[-1] == feature.vocabulary.eos_id else tokens

    def _text(self, example: dict[str, Any], key: str) -> str:
        text = example.get(f"{key}_pretokenized")
        if isinstance(text, bytes):
            return text.decode(errors="replace")
        return self.task.output_features[key].vocabulary.decode(self._ids(example, key))

    def _our_text(self, example: dict[str, Any]) -> str:
        if self.streams:
            return self.vocabulary.decode(self._ids(example, "targets"))
        return self._text(example, "targets")

    def _own_text(self, text: str) -> str:
        """A model whose text is ids written as numbers leaves the decoding to the Task."""
        own = self.task.output_features["targets"].vocabulary
        if not self.streams or isinstance(own, seqio.SentencePieceVocabulary):
            return text
        return own.decode([int(word) for word in text.split() if word.isdigit()])

    def _is_just_text(self) -> bool:
        first, second = (
            list(itertools.islice(self._examples(self.splits[0], seed), _EXAMPLES_LOOKED_AT))
            for seed in (0, 1)
        )
        return len(first) == len(second) and all(
            self._tokens_are_text(example)
            and all(self._text(example, key) == self._text(again, key) for key in self._keys)
            for example, again in zip(first, second, strict=True)
        )

    def _tokens_are_text(self, example: dict[str, Any]) -> bool:
        """Whether isoflop, given the Task's vocabulary, would make the same tokens of the text."""
        for key in self._keys:
            if not isinstance(example.get(f"{key}_pretokenized"), bytes):
                return False
            own, text = self.task.output_features[key].vocabulary, self._text(example, key)
            if isinstance(own, seqio.SentencePieceVocabulary):
                ours = _vocabulary_of(own.sentencepiece_model_file)
                named = self._names_sentinels(example, key)
                (encoded,) = ours.encode_with_sentinels([text]) if named else ours.encode([text])
            else:
                encoded = own.encode_tf(example[f"{key}_pretokenized"]).numpy().tolist()
            same = self._ids(example, key) in (encoded, encoded[: self.lengths[key] - 1])
            if not same and "\ufffd" not in text:  # It stands for bytes that are not UTF-8.
                return False
        return True

    def _names_sentinels(self, example: dict[str, Any], key: str) -> bool:
        """Whether the text has "<extra_id_", and the Task's vocabulary has such pieces."""
        own = self.task.output_features[key].vocabulary
        return (
            b"<extra_id_" in example.get(f"{key}_pretokenized", b"")
            and isinstance(own, seqio.SentencePieceVocabulary)
            and len(own.encode(sentinel_name(0))) == 1
        )

    def _labels(self) -> tuple[str, ...]:
        if self.streams or "train" not in self.splits:
            return ()
        labels, count = set(), 0
        for count, example in enumerate(self._examples("train"), start=1):  # noqa: B007
            labels.add(self._text(example, "targets"))
            if len(labels) > MOST_LABELS:
                return ()
        return tuple(sorted(labels)) if len(labels) <= max(count / 2, 2) else ()

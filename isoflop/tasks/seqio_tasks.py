"""A user's seqio Task as a data set, with its own preprocessors and metrics."""

import functools
import hashlib
import inspect
import itertools
import json
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from isoflop.data.imported_pieces import plain_ids
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.metrics import Metric
from isoflop.tasks.dataset import Dataset, Declaration, Example
from isoflop.tasks.table_folder import MOST_LABELS
from isoflop.tasks.tensorflow_imports import seqio
from isoflop.tasks.text_files import Notes

_EXAMPLES_LOOKED_AT = 100
_ANY_LENGTH = {"inputs": 512, "targets": 512}


def names() -> list[str]:
    return [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]


def seed_for(source: Any, seed: int) -> int | None:
    """seqio refuses a seed for a Task or a Mixture with a `dataset_fn` that takes none."""
    tasks = getattr(source, "tasks", [source])
    functions = filter(None, (getattr(task.source, "_dataset_fn", None) for task in tasks))
    return seed if all("seed" in inspect.signature(f).parameters for f in functions) else None


def members(name: str) -> dict[str, float] | None:
    """A Mixture's Tasks with their rates, or None for a Task."""
    if name not in seqio.MixtureRegistry.names():
        return None
    mixture = seqio.MixtureRegistry.get(name)
    try:
        return {task.name: float(mixture.get_rate(task)) for task in mixture.tasks}
    except (ValueError, AssertionError, AttributeError, TypeError) as error:
        raise UserError(f"seqio cannot work out the rates of {name}: {error}") from error


class SeqioDataset(Dataset):
    """If its tokens are just its text's, it is read as text, and serves any vocabulary.

    With only "targets" it is then a corpus, and with few different targets classification.
    Otherwise its own tokens are used, and `vocabulary` says whose they are.
    """

    def __init__(
        self, name: str, lengths: dict[str, int] | None = None, stream: bool = False
    ) -> None:
        self.task, self.lengths = seqio.TaskRegistry.get(name), _ANY_LENGTH | (lengths or {})
        self.splits = tuple(self.task.splits)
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
        file = epath.Path(own.sentencepiece_model_file)
        return Vocabulary(file.read_bytes())

    def require_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Its own tokens mean something only to a model that has the same pieces."""
        ours, theirs = vocabulary.pieces, self.vocabulary.pieces
        same = ours.count == theirs.count and all(
            vocabulary.piece(n) == self.vocabulary.piece(n) for n in range(theirs.count)
        )
        if not same:
            raise UserError(
                f"{self.task.name} makes its own tokens, and its vocabulary is not the model's. "
                "Give its output_features the model's vocabulary.model."
            )

    def read(self, split: str, notes: Notes) -> Iterator[Example]:
        declaration = self.declaration
        for example in self._examples(split):
            *inputs, target = (self._text(example, key) for key in self._keys)
            if declaration.kind == "corpus":
                yield Example((target,))
            elif declaration.labels and target not in declaration.labels and split != "test":
                raise UserError(
                    f"{self.task.name}: the {split} split has the target {target!r}, which the "
                    "training split lacks."
                )
            else:
                known = not declaration.labels or target in declaration.labels
                tokens = (self._ids(example, "inputs"), self._ids(example, "targets"))
                made = Example(tuple(inputs) or ("",), (target if known else None,))
                yield made._replace(tokens=tokens) if self.streams else made

    @functools.cache  # noqa: B019
    def source_fingerprint(self, split: str) -> str:
        """A Task may read anything, so only what it yields can tell whether it changed."""
        content = hashlib.sha256(repr(self.streams).encode())
        streamed = self.streams and split == "train"
        for example in itertools.islice(
            self._examples(split), _EXAMPLES_LOOKED_AT if streamed else None
        ):
            seen = [(self._text(example, key), self._ids(example, key)) for key in self._keys]
            content.update(json.dumps(seen).encode())
        return content.hexdigest()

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

    def _examples(self, split: str, seed: int = 0) -> Iterator[dict[str, Any]]:
        made = self.task.get_dataset(
            self.lengths,
            split,
            shuffle=False,
            seed=seed_for(self.task, seed),
            trim_output_features=False,
        )
        return made.as_numpy_iterator()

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
        for example, again in zip(first, second, strict=False):
            for key in self._keys:
                text, ids = example.get(f"{key}_pretokenized"), self._ids(example, key)
                if not isinstance(text, bytes) or text != again[f"{key}_pretokenized"]:
                    return False
                own = self.task.output_features[key].vocabulary
                encoded = own.encode_tf(text).numpy().tolist()
                if ids != encoded and ids != encoded[: self.lengths[key] - 1]:
                    return False
        return len(first) == len(second)

    def _labels(self) -> tuple[str, ...]:
        if self.streams or "train" not in self.splits:
            return ()
        labels, count = set(), 0
        for count, example in enumerate(self._examples("train"), start=1):  # noqa: B007
            labels.add(self._text(example, "targets"))
            if len(labels) > MOST_LABELS:
                return ()
        return tuple(sorted(labels)) if len(labels) <= max(count / 2, 2) else ()

"""Between seqio and isoflop: built-in data sets as Tasks, and users' Tasks as data sets.

Importing this module imports TensorFlow, so everything else does so only when it must.
"""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isoflop import storage
from isoflop.data.sentence_pieces import SentencePieces
from isoflop.data.vocabulary import FILE_NAME, Vocabulary
from isoflop.errors import UserError
from isoflop.tasks.cleaning.page import Page
from isoflop.tasks.cleaning.rules import Rules, clean_page
from isoflop.tasks.dataset import Dataset, Declaration, Example
from isoflop.tasks.text_files import Notes

os.environ.setdefault("NO_GCE_CHECK", "true")  # Or TensorFlow asks the cloud's metadata address.

import seqio
import tensorflow as tf

# TensorFlow only reads data here. The accelerators are JAX's.
tf.config.set_visible_devices([], "GPU")

_MOST_LABELS = 100
_EXAMPLES_CHECKED_FOR_RANDOMNESS = 100


class SeqioVocabulary(seqio.SentencePieceVocabulary):
    """isoflop's ids. seqio's own `extra_ids` would turn "<extra_id_0>" in text into a sentinel."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not isinstance(vocabulary.pieces, SentencePieces):
            raise UserError("A seqio Task needs a SentencePiece vocabulary.")
        folder = storage.cache_dir() / "vocabularies" / vocabulary.fingerprint
        storage.build_once(folder, vocabulary.save)
        super().__init__(str(folder / FILE_NAME))
        self._size = vocabulary.ids.first_sentinel + 1

    @property
    def vocab_size(self) -> int:
        return self._size


def add_task(dataset: Dataset, vocabulary: Vocabulary) -> Any:
    """Adds `dataset` to seqio.TaskRegistry in T5's text-to-text form, and returns the Task."""
    declaration = dataset.declaration
    keys = ["targets"] if declaration.kind == "corpus" else ["inputs", "targets"]

    def examples(split: str, shuffle_files: bool = False, seed: int | None = None) -> Any:
        return tf.data.Dataset.from_generator(
            lambda: map(declaration.as_text, dataset.read(split, Notes())),
            output_signature={key: tf.TensorSpec([], tf.string) for key in keys},
        )

    def accuracy(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
        split = str.split if declaration.kind == "tagging" else lambda text: [text]
        right = [
            label == guess
            for target, prediction in zip(targets, predictions, strict=True)
            for label, guess in itertools.zip_longest(split(target), split(prediction))
            if label not in (None, "_")
        ]
        return {"accuracy": 100 * sum(right) / len(right)}

    seqio.TaskRegistry.remove(declaration.name)
    return seqio.TaskRegistry.add(
        declaration.name,
        source=seqio.FunctionDataSource(examples, dataset.splits),
        preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
        output_features={key: seqio.Feature(SeqioVocabulary(vocabulary)) for key in keys},
        metric_fns=[] if declaration.kind == "corpus" else [accuracy],
    )


def c4_preprocessor(key: str = "text", **rules: Any) -> Callable[[Any], Any]:
    """A seqio preprocessor that cleans `key`, and drops pages, by the rules that need one page.

    `rules` are fields of Rules. A list of domains is held against the feature "url".
    """
    chosen = Rules(**rules)
    for name in rules.keys() & {"one_page_per_url", "urls", "duplicates", "validation_one_in"}:
        raise UserError(f"The rule {name} needs the whole corpus. Use `isoflop clean` for it.")

    def cleaned(text: bytes, url: bytes) -> bytes:
        page = Page(text.decode(errors="replace"), url.decode(errors="replace"))
        return clean_page(page, chosen).text.encode()

    def clean(example: dict[str, Any]) -> dict[str, Any]:
        url = example["url"] if chosen.domains else ""
        text = tf.numpy_function(cleaned, [example[key], url], tf.string, stateful=False)
        return example | {key: tf.ensure_shape(text, [])}

    return lambda dataset: dataset.map(clean).filter(lambda example: example[key] != "")


def task_names() -> list[str]:
    return list(seqio.TaskRegistry.names())


class SeqioDataset(Dataset):
    """A user's Task, read as text so that it serves a model with any vocabulary.

    A Task with only "targets" is a corpus. One with "inputs" is classification, and its labels
    are the targets of its training split.
    """

    def __init__(self, name: str) -> None:
        self._task = seqio.TaskRegistry.get(name)
        self.splits = tuple(self._task.splits)
        self._keys = [key for key in ("inputs", "targets") if key in self._task.output_features]
        if "targets" not in self._keys:
            raise UserError(f'The Task {name} needs "targets" among its output_features.')
        self.declaration = Declaration(name, "corpus")
        self.require_split("train")
        self._refuse_randomness()
        if "inputs" in self._keys:
            self.declaration = Declaration(name, "classification", self._labels())

    def read(self, split: str, notes: Notes) -> Iterator[Example]:
        for *inputs, target in self._texts(split):
            if inputs and target not in self.declaration.labels:
                raise UserError(
                    f"{self._task.name}: the {split} split has the target {target!r}, which the "
                    "training split lacks."
                )
            yield Example(tuple(inputs), (target,)) if inputs else Example((target,))

    @functools.cache  # noqa: B019
    def source_fingerprint(self, split: str) -> str:
        # A Task may read anything, so only what it yields can tell whether it changed.
        content = hashlib.sha256()
        for texts in self._texts(split):
            content.update(json.dumps(texts).encode())
        return content.hexdigest()

    def _texts(self, split: str) -> Iterator[list[str]]:
        examples = self._task.get_dataset(None, split, shuffle=False)
        for example in examples.as_numpy_iterator():
            yield [self._text(example, key) for key in self._keys]

    def _text(self, example: dict[str, Any], key: str) -> str:
        text = example.get(f"{key}_pretokenized")
        if not isinstance(text, bytes):
            raise UserError(
                f'{self._task.name} keeps no text for "{key}". End its preprocessors with '
                "seqio.preprocessors.tokenize, and leave corruption to the objective."
            )
        return text.decode(errors="replace")

    def _refuse_randomness(self) -> None:
        first, second = (
            list(itertools.islice(self._texts("train"), _EXAMPLES_CHECKED_FOR_RANDOMNESS))
            for _ in range(2)
        )
        if first != second:
            raise UserError(
                f"{self._task.name} gives other examples each time it is read, and a token store "
                "would freeze one draw. Remove its random preprocessors."
            )

    def _labels(self) -> tuple[str, ...]:
        labels = set()
        for _, target in self._texts("train"):
            labels.add(target)
            if len(labels) > _MOST_LABELS:
                raise UserError(
                    f"{self._task.name} has more than {_MOST_LABELS} different targets. A Task "
                    "with inputs is read as classification, so its targets must be label names."
                )
        return tuple(sorted(labels))

"""isoflop's data sets as seqio Tasks and Mixtures, for T5X and other users of seqio."""

import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from isoflop import storage
from isoflop.corpus.cleaning.page import Page
from isoflop.corpus.cleaning.rules import Rules, clean_page
from isoflop.data.dataset import Dataset, Example
from isoflop.data.file_dataset import FileDataset
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.tokenizers.sentence_pieces import SentencePieces
from isoflop.data.vocabulary import FILE_NAME, Vocabulary
from isoflop.errors import EmptySplitError, UserError
from isoflop.tasks.kinds import kind_named
from isoflop.tasks.kinds.base import target_of
from isoflop.tasks.mixing import Mixing
from isoflop.tasks.seqio.registry import BridgedSource
from isoflop.tasks.seqio.tensorflow_imports import seqio, tf

logger = logging.getLogger(__name__)

# Published files may be sorted, by label or by source, and seqio itself shuffles only 1,000.
_SHUFFLED_AT_ONCE = 100_000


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
    return add_lazy_task(lambda: dataset, SeqioVocabulary(vocabulary))


def add_lazy_task(opened: Callable[[], Dataset], pieces: Any) -> Any:
    """`add_task` for the data set that `opened` gives when it is read, and seqio's vocabulary."""
    declaration = opened().declaration
    vocabulary = functools.cache(lambda: Vocabulary.of_model(pieces.sp_model))
    labelled = not declaration.is_corpus
    keys = ["inputs", "targets"] if labelled else ["targets"]

    def features(example: Example) -> dict[str, str]:
        if not labelled:
            return {"targets": example.texts[0]}
        kind = kind_named(declaration.kind)
        reference = json.dumps(kind.reference(declaration, example))
        return dict(zip(keys, kind.text(declaration, example), strict=True), reference=reference)

    def examples(split: str, shuffle_files: bool = False, seed: int | None = None) -> Any:
        _files_of(dataset := opened(), split)
        signature = dict.fromkeys(keys + ["reference"] * labelled, tf.TensorSpec([], tf.string))
        read = tf.data.Dataset.from_generator(
            lambda: map(features, _taught(dataset, split)), output_signature=signature
        )
        return read.shuffle(_SHUFFLED_AT_ONCE, seed) if shuffle_files and labelled else read

    counts: dict[Any, int] = {}

    def count(split: str) -> int:
        dataset = opened()
        if (key := (split, *_files_of(dataset, split))) not in counts:
            counts[key] = sum(1 for _ in _taught(dataset, split))
        return counts[key]

    def postprocess(text: str, example: Mapping[str, Any], is_target: bool = False) -> Any:
        reference = json.loads(example["reference"])
        if is_target:
            return target_of(reference, written=True)
        reference["targets"] = example.get("targets_pretokenized", b"").decode()
        return kind_named(declaration.kind).read_text(
            text, reference, declaration.labels, vocabulary()
        )

    def scores(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
        metrics = kind_named(declaration.kind).metrics_named(
            declaration.metrics, declaration.labels, declaration.name
        )
        return {name: m(targets, predictions) for name, m in metrics.items() if m.applies(targets)}

    seqio.TaskRegistry.remove(declaration.name)
    return seqio.TaskRegistry.add(
        declaration.name,
        source=BridgedSource(examples, opened().splits, count),
        preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
        output_features={key: seqio.Feature(pieces) for key in keys},
        postprocess_fn=postprocess if labelled else None,
        metric_fns=[scores] * labelled,
    )


def _taught(dataset: Dataset, split: str) -> Iterator[Example]:
    examples = dataset.read(split, warnings := ReadWarnings())
    yield from (example for example in examples if example.teaches_text or split != "train")
    for message in warnings.messages():
        logger.warning("%s (%s): %s", dataset.declaration.name, split, message)


def _files_of(dataset: Dataset, split: str) -> Sequence[Any]:
    """Raises now if they are missing. TensorFlow would bury that in an error of its own."""
    try:
        return dataset.files(split) if isinstance(dataset, FileDataset) else ()
    except EmptySplitError as error:
        advice = "Outside isoflop's commands, ISOFLOP_DATA_DIR is DATA_DIR."
        raise UserError(f"{error} {advice}") from None


def add_mixture(
    name: str, datasets: Sequence[Dataset], mixing: Mixing, vocabulary: Vocabulary
) -> Any:
    """Adds the data sets as Tasks, and their Mixture at the rates that isoflop would use."""
    kept = [dataset for dataset in datasets if dataset.declaration.name not in mixing.leave_out]
    rates = [
        (
            add_task(dataset, vocabulary).name,
            mixing.rate_of(sum(1 for _ in dataset.read("train", ReadWarnings()))),
        )
        for dataset in kept
    ]
    seqio.MixtureRegistry.remove(name)
    return seqio.MixtureRegistry.add(name, rates)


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

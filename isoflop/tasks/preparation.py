"""Tokenises data sets into the cache, once for each source and vocabulary."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from isoflop import settings, storage
from isoflop.data import store
from isoflop.data.examples import UNLABELLED
from isoflop.data.store import Record, TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.data.vocabulary_training import train_vocabulary
from isoflop.errors import UserError
from isoflop.tasks.dataset import Dataset, Declaration, Example
from isoflop.tasks.text_files import Notes

logger = logging.getLogger(__name__)

# Raise this with any change that makes the same examples give other vocabularies or records.
_REVISION = 2
_CHARACTERS_AT_ONCE = 2**22


class EmptySplitError(UserError):
    """A split has no examples."""


def vocabulary_of(corpus: Dataset, size: int) -> Vocabulary:
    """A vocabulary trained on the corpus's training split."""

    def build(folder: epath.Path) -> None:
        logger.info("Training a vocabulary of %s ids", f"{size:,}")
        examples = _examples(corpus, "train", Notes())
        train_vocabulary((text for example in examples for text in example.texts), size).save(
            folder
        )

    key = settings.fingerprint([_REVISION, corpus.source_fingerprint("train"), size])
    return Vocabulary.load(storage.build_once(storage.cache_dir() / "vocabularies" / key, build))


def store_of(dataset: Dataset, split: str, vocabulary: Vocabulary) -> TokenStore:
    declaration = dataset.declaration
    dataset.require_split(split)

    def build(folder: epath.Path) -> None:
        logger.info("Tokenising %s (%s)", declaration.name, split)
        notes = Notes()
        about: dict[str, Any] = {
            "name": declaration.name,
            "split": split,
            "kind": declaration.kind,
            "labels": declaration.labels,
            "metrics": declaration.metrics,
            "remark": declaration.remark,
            "vocabulary": vocabulary.fingerprint,
        }

        def records() -> Iterator[Record]:
            tokens = unknown = 0
            for record in _records(declaration, _examples(dataset, split, notes), vocabulary):
                text = record.get("tokens") or record.get("first", [])
                tokens, unknown = tokens + len(text), unknown + text.count(vocabulary.ids.unk)
                yield record
            if not tokens:
                raise UserError(f"{declaration.name} holds no text in its {split} split.")
            about["notes"] = notes.messages()
            if unknown:
                about["notes"].append(f"{unknown / tokens:.3%} of its tokens are unknown")

        store.write_store(folder, records(), about)
        vocabulary.save(folder)

    source = dataset.source_fingerprint(split)
    key = settings.fingerprint(
        [_REVISION, store.FORMAT_VERSION, declaration, split, source, vocabulary.fingerprint]
    )
    return TokenStore(storage.build_once(storage.cache_dir() / "stores" / key, build))


def _examples(dataset: Dataset, split: str, notes: Notes) -> Iterator[Example]:
    examples = dataset.read(split, notes)
    if (first := next(examples, None)) is None:
        held_out = dataset.declaration.kind == "corpus" and split != "train"
        raise EmptySplitError(
            f"The {split} split of {dataset.declaration.name} is empty"
            + (": it gets one document in a hundred." if held_out else ". Check its files.")
            + "".join(f"\n{message}" for message in notes.messages())
        )
    return itertools.chain([first], examples)


def _records(
    declaration: Declaration, examples: Iterable[Example], vocabulary: Vocabulary
) -> Iterator[Record]:
    if declaration.kind == "corpus":
        for documents in _in_bulk(example.texts[0] for example in examples):
            yield from ({"tokens": tokens} for tokens in vocabulary.encode(documents))
        return
    numbers: dict[str | None, int] = {name: n for n, name in enumerate(declaration.labels)}
    numbers[None] = UNLABELLED
    for example in examples:
        text = declaration.as_text(example)
        *parts, inputs, targets = vocabulary.encode([*example.texts, *text.values()])
        labels = [numbers[label] for label in example.labels]
        if declaration.kind == "tagging":
            words = vocabulary.encode_words(example.texts)
            starts = list(itertools.accumulate(map(len, words[:-1]), initial=0))
            segments = {"first": list(itertools.chain(*words)), "word_starts": starts}
        else:
            segments = dict(zip(("first", "second"), parts, strict=False))
        yield {**segments, "labels": labels, "inputs": inputs, "targets": targets}


def _in_bulk(documents: Iterable[str]) -> Iterator[list[str]]:
    held: list[str] = []
    characters = 0
    for document in documents:
        held.append(document)
        characters += len(document)
        if characters >= _CHARACTERS_AT_ONCE:
            yield held
            held, characters = [], 0
    yield held

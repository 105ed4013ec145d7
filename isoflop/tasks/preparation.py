"""Tokenises data sets into the cache, once for each source and vocabulary."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from isoflop import settings, storage
from isoflop.data import store
from isoflop.data.store import Record, TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.data.vocabulary_training import VocabularyRecipe, train_vocabulary
from isoflop.errors import EmptySplitError, UserError
from isoflop.tasks.dataset import Dataset, Declaration
from isoflop.tasks.records import records_of
from isoflop.tasks.text_files import Notes
from isoflop.tasks.workers import Workers

logger = logging.getLogger(__name__)

# Raise this with any change that makes the same examples give other vocabularies or records.
_REVISION = 3
_PART_NAME = "part.json"


@dataclasses.dataclass(frozen=True)
class _Part:
    """A piece of a split that one worker tokenises. It is finished once it has its record."""

    dataset: Dataset
    folder: epath.Path

    @property
    def record(self) -> epath.Path:
        return self.folder / _PART_NAME


def vocabulary_of(corpora: Sequence[tuple[Dataset, float]], recipe: VocabularyRecipe) -> Vocabulary:
    """A vocabulary trained on the training splits of corpora, each with its weight."""

    def build(folder: epath.Path) -> None:
        sources = [(_training_texts(corpus), weight) for corpus, weight in corpora]
        train_vocabulary(sources, recipe).save(folder)

    sources = [(corpus.source_fingerprint("train"), weight) for corpus, weight in corpora]
    key = settings.fingerprint([_REVISION, sources, recipe])
    return Vocabulary.load(storage.build_once(storage.cache_dir() / "vocabularies" / key, build))


def store_of(
    dataset: Dataset, split: str, vocabulary: Vocabulary, workers: Workers | None = None
) -> TokenStore:
    """Parts are tokenised side by side, and those that were finished before a kill are kept."""
    declaration, workers = dataset.declaration, workers or Workers()
    dataset.require_split(split)
    source = dataset.source_fingerprint(split)
    key = settings.fingerprint(
        [_REVISION, store.FORMAT_VERSION, declaration, split, source, vocabulary.fingerprint]
    )
    stores = storage.cache_dir() / "stores"
    # Beam's workers may be on other machines, which do not see the cache.
    scratch = storage.path_of(workers.option("temp_location") or stores) / f".{key}.parts"

    def build(folder: epath.Path) -> None:
        logger.info("Tokenising %s (%s)", declaration.name, split)
        parts = [_Part(part, scratch / str(n)) for n, part in enumerate(dataset.parts(split))]
        left = [part for part in parts if not part.record.exists()]
        if len(left) < len(parts):
            logger.info("Resuming: %d of %d parts are done", len(parts) - len(left), len(parts))
        workers.for_each("Tokenising", functools.partial(_tokenise, split, vocabulary.model), left)
        done = {p.folder: storage.read_versioned(p.record, store.FORMAT_VERSION) for p in parts}
        if not any(part["shards"] for part in done.values()):
            scratch.rmtree(missing_ok=True)
        about = {
            "name": declaration.name,
            "split": split,
            "kind": declaration.kind,
            "labels": declaration.labels,
            "metrics": declaration.metrics,
            "remark": declaration.remark,
            "symmetric": declaration.symmetric,
            "official_size": (declaration.sizes or {}).get(split),
            "vocabulary": vocabulary.fingerprint,
            "notes": _notes_on(declaration, split, list(done.values())),
        }
        store.join_parts(folder, done, about)
        vocabulary.save(folder)

    folder = storage.build_once(stores / key, build)
    scratch.rmtree(missing_ok=True)
    return TokenStore(folder)


def _tokenise(split: str, model: bytes, part: _Part) -> None:
    vocabulary, notes, counts = Vocabulary(model), Notes(), {"tokens": 0, "unknown": 0}

    def counted(record: Record) -> Record:
        text = record.get("tokens") or record.get("inputs", [])
        counts["tokens"] += len(text)
        counts["unknown"] += text.count(vocabulary.ids.unk)
        return record

    records = records_of(part.dataset.declaration, part.dataset.read(split, notes), vocabulary)
    layout = store.write_shards(part.folder, map(counted, records))
    version = {"format_version": store.FORMAT_VERSION}
    storage.write_json(part.record, {**version, **layout, **counts, "notes": notes.causes})


def _notes_on(declaration: Declaration, split: str, parts: Sequence[dict[str, Any]]) -> list[str]:
    """What a user must know of a split. One without text is refused."""
    notes = Notes()
    for part in parts:
        notes.update(part["notes"])
    if not any(part["shards"] for part in parts):
        raise _empty(declaration, split, notes)
    tokens, unknown = (sum(part[count] for part in parts) for count in ("tokens", "unknown"))
    if not tokens:
        raise UserError(f"{declaration.name} holds no text in its {split} split.")
    rate = [f"{unknown / tokens:.3%} of its tokens are unknown"] if unknown else []
    count = sum(shard["records"] for part in parts for shard in part["shards"])
    official = (declaration.sizes or {}).get(split, count)
    size = [f"it has {count:,} examples, and the official split {official:,}"]
    return notes.messages() + rate + size * (count != official)


def _training_texts(dataset: Dataset) -> Iterator[str]:
    notes, empty = Notes(), True
    for example in dataset.read("train", notes):
        empty = False
        yield from example.texts
        yield from filter(None, example.labels if dataset.declaration.kind == "generation" else ())
    if empty:
        raise _empty(dataset.declaration, "train", notes)


def _empty(declaration: Declaration, split: str, notes: Notes) -> EmptySplitError:
    empty = f"The {split} split of {declaration.name} is empty"
    if declaration.kind == "corpus" and split != "train":
        empty += ": it gets one document in a hundred, or from `isoflop clean` one in a thousand."
    else:
        empty += ". Check its files."
    return EmptySplitError("\n".join([empty, *notes.messages()]))

"""Turns examples into the records of a token store."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

from isoflop.data.dataset import Declaration, Example
from isoflop.data.store import Field, Record
from isoflop.data.vocabulary import Vocabulary

_CHARACTERS_AT_ONCE = 2**22


def records_of(
    declaration: Declaration, examples: Iterable[Example], vocabulary: Vocabulary
) -> Iterator[Record]:
    if declaration.is_corpus:
        for sentinels, alike in itertools.groupby(examples, lambda example: example.sentinels):
            encode = vocabulary.encode_with_sentinels if sentinels else vocabulary.encode
            for documents in _in_bulk(example.texts[0] for example in alike):
                yield from ({"tokens": tokens} for tokens in encode(documents))
        return
    from isoflop.tasks.kinds import (
        kind_named,  # It imports JAX, which a corpus's workers go without.
    )

    kind = kind_named(declaration.kind)
    for example in examples:
        encode = vocabulary.encode_with_sentinels if example.sentinels else vocabulary.encode
        inputs, targets = example.tokens or encode(kind.text(declaration, example))
        yield {
            **kind.record(declaration, example, vocabulary),
            "inputs": inputs,
            "targets": targets,
            "not_a_target": [] if example.teaches_text else [1],
            "reference": list(json.dumps(kind.reference(declaration, example)).encode()),
        }


def as_fields(records: Sequence[Record]) -> dict[str, Field]:
    """Returns records with the same fields as a token store would, but held in memory."""
    return {name: Field.of([record[name] for record in records]) for name in records[0]}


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

"""Turns examples into the records of a token store, many at a time."""

import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from isoflop.data.dataset import Declaration, Example
from isoflop.data.store import Block, Field, PackedRecords, Record
from isoflop.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    from isoflop.tasks.kinds import Kind

_CHARACTERS_AT_ONCE = 2**22
_EXAMPLES_AT_ONCE = 2**13
_PLAIN = Example(())


def blocks_of(
    declaration: Declaration, examples: Iterable[Example], vocabulary: Vocabulary
) -> Iterator[Block]:
    """Yields the examples' records in order, in blocks: for each field, a row for each example."""
    for sentinels, alike in itertools.groupby(examples, operator.attrgetter("sentinels")):
        for batch in _batches(alike):
            if declaration.is_corpus:
                encode = vocabulary.encode_with_sentinels if sentinels else vocabulary.encode
                yield {"tokens": encode([example.texts[0] for example in batch])}
            else:
                yield _task_block(declaration, batch, vocabulary)


def records_of(
    declaration: Declaration, examples: Iterable[Example], vocabulary: Vocabulary
) -> Iterator[Record]:
    """Yields each example's record. All must have the same fields."""
    for block in blocks_of(declaration, examples, vocabulary):
        yield from (
            dict(zip(block, rows, strict=True)) for rows in zip(*block.values(), strict=True)
        )


def as_fields(records: Sequence[Record]) -> dict[str, Field]:
    """Returns records with the same fields as a token store would, but held in memory."""
    return {name: Field.of([record[name] for record in records]) for name in records[0]}


def _task_block(task: Declaration, examples: Sequence[Example], vocabulary: Vocabulary) -> Block:
    from isoflop.tasks.kinds import kind_named  # It imports JAX, which a corpus's workers lack.

    kind = kind_named(task.kind)
    texts, labels, *others = zip(*examples, strict=True)
    is_plain = all(
        values.count(usual) == len(values) for values, usual in zip(others, _PLAIN[2:], strict=True)
    )
    if not (kind.texts_and_label and is_plain):
        return _any_block(kind, task, examples, vocabulary)
    # What follows from a label is worked out once for all the examples that have it.
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    places = np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))
    by_label = _any_block(kind, task, [Example((), label) for label in numbers], vocabulary)
    segments = (PackedRecords.of(vocabulary.encode(one)) for one in zip(*texts, strict=True))
    block = dict(zip(("first", "second"), segments, strict=False))
    block |= {name: PackedRecords.of(rows).take(places) for name, rows in by_label.items()}
    if task.prefix or task.fields or "second" in block:
        inputs = vocabulary.encode([kind.text(task, example)[0] for example in examples])
        return block | {"inputs": PackedRecords.of(inputs)}
    return block | {"inputs": block["first"]}


def _any_block(
    kind: "Kind", task: Declaration, examples: Sequence[Example], vocabulary: Vocabulary
) -> Block:
    encode = vocabulary.encode_with_sentinels if examples[0].sentinels else vocabulary.encode
    records = [kind.record(task, example, vocabulary) for example in examples]
    texts = iter(encode([text for e in examples if not e.tokens for text in kind.text(task, e)]))
    written = [example.tokens or (next(texts), next(texts)) for example in examples]
    return {name: [record[name] for record in records] for name in records[0]} | {
        "inputs": [inputs for inputs, _ in written],
        "targets": [targets for _, targets in written],
        "not_a_target": [[] if example.teaches_text else [1] for example in examples],
        "reference": [list(json.dumps(kind.reference(task, e)).encode()) for e in examples],
    }


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    held: list[Example] = []
    characters = 0
    for example in examples:
        held.append(example)
        characters += sum(map(len, example.texts))
        if characters >= _CHARACTERS_AT_ONCE or len(held) >= _EXAMPLES_AT_ONCE:
            yield held
            held, characters = [], 0
    if held:
        yield held

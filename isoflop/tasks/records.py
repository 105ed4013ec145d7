"""Turns examples into the records of a token store."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from isoflop.data import edit_rows
from isoflop.data.dataset import Declaration, Example
from isoflop.data.edits.alignment import changes_between
from isoflop.data.rows.examples import UNLABELLED
from isoflop.data.store import Field, Record
from isoflop.data.vocabulary import Vocabulary
from isoflop.metrics.text import answer_words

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
    for example in examples:
        encode = vocabulary.encode_with_sentinels if example.sentinels else vocabulary.encode
        inputs, targets = example.tokens or encode(declaration.text_of(example))
        reference = declaration.reference_of(example)
        yield {
            **_for_heads(declaration, example, reference, vocabulary),
            "inputs": inputs,
            "targets": targets,
            "not_a_target": [] if example.teaches_text else [1],
            "reference": list(json.dumps(reference).encode()),
        }


def in_memory(
    declaration: Declaration, examples: Iterable[Example], vocabulary: Vocabulary
) -> dict[str, Field]:
    held = list(records_of(declaration, examples, vocabulary))
    return {name: Field.of([record[name] for record in held]) for name in held[0]}


def _for_heads(
    declaration: Declaration, example: Example, reference: dict[str, Any], vocabulary: Vocabulary
) -> Record:
    kind, (texts, labels) = declaration.kind, example[:2]
    if kind == "generation":
        return {}
    if kind == "span":
        return _span(example, vocabulary)
    if kind == "correction":
        words = texts[0].split()
        changes = changes_between(words, (labels[0] or "").split())
        return _words(words, vocabulary) | {"changes": edit_rows.as_record(changes)}
    if kind == "multiple_choice":
        first, *choices = vocabulary.encode(texts)
        return {
            "first": first,
            "choices": list(itertools.chain(*choices)),
            "choice_ends": list(itertools.accumulate(map(len, choices))),
            "labels": [n for n, name in enumerate(reference["choices"]) if name in labels],
        }
    if kind == "regression":
        numbers = [int(np.float32(reference["target"] or 0).view(np.int32))]
    else:
        numbers = [UNLABELLED if n is None else declaration.label_numbers[n] for n in labels]
    if kind == "tagging":
        return {**_words(texts, vocabulary), "labels": numbers}
    encode = vocabulary.encode_with_sentinels if example.sentinels else vocabulary.encode
    segments = dict(zip(("first", "second"), encode(texts), strict=False))
    return segments | {"labels": numbers}


def _words(words: Sequence[str], vocabulary: Vocabulary) -> dict[str, list[int]]:
    pieces = vocabulary.encode_words(words)
    starts = list(itertools.accumulate(map(len, pieces), initial=0))[:-1]
    return {"first": list(itertools.chain(*pieces)), "word_starts": starts}


def _span(example: Example, vocabulary: Vocabulary) -> Record:
    """`labels` are the answer's first and last token, or nothing if there is no answer.

    They are −1 if those tokens would not score as the answer, as "1990s" does not for "1990".
    """
    question, context = example.texts
    tokens, offsets = vocabulary.encode_with_offsets(context)
    labels: list[int] = []
    if answer := next(iter(example.labels), None):
        start = example.answer_start + len(answer) - len(answer.lstrip())
        stop = start + len(answer.strip())
        # A character's bytes but the last are empty spans, and stand where it begins.
        within = [n for n, (a, b) in enumerate(offsets) if a < stop and (b > start or a == start)]
        pointed = context[offsets[within[0]][0] : offsets[within[-1]][1]] if within else ""
        exact = within and answer_words(pointed) == answer_words(answer)
        labels = [within[0], within[-1]] if exact else [UNLABELLED, UNLABELLED]
    return {"first": vocabulary.encode([question])[0], "second": tokens, "labels": labels}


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

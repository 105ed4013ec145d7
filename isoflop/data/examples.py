"""Labelled examples from a store, as rows of fixed length in the view a model reads.

A labelled record holds `first` and perhaps `second` (the segments), `labels` (one, or one for
each word, with `word_starts`), and `inputs` and `targets` (T5's text).
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from isoflop.data.batching import Table
from isoflop.data.store import Field, TokenStore
from isoflop.data.token_ids import TokenIds
from isoflop.errors import UserError

UNLABELLED = -1

Ids = Int[np.ndarray, " length"]
Fields = TokenStore | Mapping[str, Field]


@dataclasses.dataclass(frozen=True)
class Framing:
    """The special tokens around segments: an `opening`, a `closing` after each, more `between`."""

    opening: tuple[int, ...]
    closing: int
    pad: int
    between: tuple[int, ...] = ()

    @classmethod
    def bert(cls, ids: TokenIds) -> "Framing":
        return cls((ids.cls,), ids.sep, ids.pad, (ids.sep,) * ids.doubled_sep)

    @classmethod
    def t5(cls, ids: TokenIds) -> "Framing":
        return cls((), ids.eos, ids.pad)

    def room(self, max_length: int, num_segments: int = 1) -> int:
        room = (
            max_length - len(self.opening) - num_segments - len(self.between) * (num_segments - 1)
        )
        if room < num_segments:
            raise UserError(f"A length of {max_length} in TASK_FEATURE_LENGTHS leaves no room.")
        return room


class ExampleRows(Table):
    """Rows in the order of their examples. The column `example` says whose each row is.

    Attributes:
        tokens_cut: how many tokens each example lost to the length limit.
    """

    def __init__(self, columns: dict[str, np.ndarray], tokens_cut: Ids) -> None:
        super().__init__(columns)
        self.tokens_cut = tokens_cut


def segment_rows(store: Fields, framing: Framing, max_length: int) -> ExampleRows:
    """One row and one label for each example. The longer segment is cut first, as in BERT."""
    fields = [store[name] for name in ("first", "second") if name in store]
    room = framing.room(max_length, len(fields))
    tokens, segments, cut = [], [], []
    for parts in zip(*fields, strict=True):
        lengths = [len(part) for part in parts]
        cut.append(max(sum(lengths) - room, 0))
        while sum(lengths) > room:
            lengths[int(lengths[-1] >= lengths[0]) * (len(parts) - 1)] -= 1
        first = [*framing.opening, *parts[0][: lengths[0]], framing.closing]
        second = [*framing.between, *parts[1][: lengths[1]], framing.closing] if parts[1:] else []
        tokens.append(first + second)
        segments.append([0] * len(first) + [1] * len(second))
    columns = _token_columns(tokens, framing.pad, max_length) | {
        "segments": _padded(segments, 0, max_length),
        "labels": np.concatenate(list(store["labels"])),
        "example": np.arange(len(tokens), dtype=np.int32),
    }
    return ExampleRows(columns, np.array(cut))


def word_rows(store: Fields, framing: Framing, max_length: int) -> ExampleRows:
    """A label on each word's first piece. A long example takes several rows, and loses no word."""
    room, shift = framing.room(max_length), len(framing.opening)
    tokens, labels, examples = [], [], []
    fields = store["first"], store["word_starts"], store["labels"]
    for example, (pieces, starts, word_labels) in enumerate(zip(*fields, strict=True)):
        by_piece = np.full(len(pieces), UNLABELLED)
        by_piece[starts] = word_labels
        for start, stop in _cuts(starts, len(pieces), room):
            tokens.append([*framing.opening, *pieces[start:stop], framing.closing])
            labels.append([UNLABELLED] * shift + [*by_piece[start:stop], UNLABELLED])
            examples.append(example)
    columns = _token_columns(tokens, framing.pad, max_length) | {
        "labels": _padded(labels, UNLABELLED, max_length),
        "example": np.array(examples, np.int32),
    }
    return ExampleRows(columns, np.zeros(len(fields[0]), int))


def text_rows(store: Fields, ids: TokenIds, max_inputs: int, max_targets: int) -> ExampleRows:
    """T5's inputs and targets, each ending in EOS."""
    longest_target = int(store["targets"].lengths().max()) + 1
    if longest_target > max_targets:
        raise UserError(
            f"A label takes {longest_target} tokens, and TASK_FEATURE_LENGTHS allows targets of "
            f"{max_targets}. Raise it."
        )
    room = Framing.t5(ids).room(max_inputs)
    inputs = [[*text[:room], ids.eos] for text in store["inputs"]]
    targets = [[*text, ids.eos] for text in store["targets"]]
    columns = _token_columns(inputs, ids.pad, max_inputs) | {
        "targets": _padded(targets, ids.pad, max_targets),
        "target_length": np.array([len(text) for text in targets], np.int32),
        "example": np.arange(len(inputs), dtype=np.int32),
    }
    return ExampleRows(columns, np.maximum(store["inputs"].lengths() - room, 0))


def _cuts(word_starts: Ids, length: int, room: int) -> Iterator[tuple[int, int]]:
    """Stretches of at most `room` pieces, which end between words where they can."""
    start = 0
    while length - start > room:
        boundary = int(word_starts[word_starts <= start + room][-1])
        stop = boundary if boundary > start else start + room
        yield start, stop
        start = stop
    yield start, length


def _token_columns(
    rows: Sequence[Sequence[int]], pad: int, max_length: int
) -> dict[str, np.ndarray]:
    lengths = np.array([len(row) for row in rows], np.int32)
    return {"tokens": _padded(rows, pad, max_length), "length": lengths}


def _padded(
    rows: Sequence[Sequence[int]], fill: int, max_length: int
) -> Int[np.ndarray, "rows length"]:
    """Pads to the longest row, rounded up so that like data sets share a compiled step."""
    width = min(-(-max(map(len, rows)) // 8) * 8, max_length)
    padded = np.full((len(rows), width), fill, np.int32)
    for out, row in zip(padded, rows, strict=True):
        out[: len(row)] = row
    return padded

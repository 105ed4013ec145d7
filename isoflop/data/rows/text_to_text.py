"""T5's inputs and targets as rows, read from the store as they are needed."""

import copy
import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Int

from isoflop.data.batching import HostBatch, Rows
from isoflop.data.rows.examples import Fields, padded, width_for
from isoflop.data.rows.framing import Framing
from isoflop.data.rows.named_fields import FieldTruncator
from isoflop.data.shuffle import shuffled

_OPEN_PACKS = 32


class TextRows:
    """One example a row. `tokens` are its inputs, and its targets end in EOS.

    Without a `truncator`, inputs that are too long lose their end.
    """

    def __init__(
        self,
        store: Fields,
        framing: Framing,
        eos: int,
        max_inputs: int,
        max_targets: int,
        truncator: FieldTruncator | None = None,
    ) -> None:
        self._inputs, self._targets = store["inputs"], store["targets"]
        self._seconds = next((store[n] for n in ("second", "choices") if n in store), None)
        self._truncator = truncator
        self.framing, self._eos = framing, eos
        self._room = np.array([framing.room(max_inputs), max_targets - 1])
        whole = np.column_stack([self._inputs.lengths(), self._targets.lengths()])
        kept = np.minimum(whole, self._room)
        self.example_lengths = kept + np.array([len(framing.opening) + 1, 1])
        self.widths = tuple(
            map(width_for, self.example_lengths.max(axis=0), (max_inputs, max_targets))
        )
        self.example_ids = np.arange(len(whole))
        self.tokens_cut = (whole - kept).sum(axis=1)
        self.unlearnable = store["not_a_target"].lengths() > 0

    def __len__(self) -> int:
        return len(self.example_ids)

    def lengths(self) -> Int[np.ndarray, " rows"]:
        return self.example_lengths[self.example_ids, 0]

    def only(self, kept: Bool[np.ndarray, " examples"]) -> "TextRows":
        fewer = copy.copy(self)
        fewer.example_ids, fewer.tokens_cut = (
            self.example_ids[kept[self.example_ids]],
            self.tokens_cut * kept,
        )
        return fewer

    def example(self, number: int) -> tuple[list[int], list[int]]:
        tokens, room = self._inputs[number], int(self._room[0])
        if self._truncator and len(tokens) > room:
            second = None if self._seconds is None else self._seconds[number]
            tokens = self._truncator.cut(tokens, room, second)
        inputs = self.framing.join(tokens[:room]).tokens
        return inputs, [*self._targets[number][: self._room[1]].tolist(), self._eos]

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        inputs, targets = zip(*map(self.example, self.example_ids[indices]), strict=True)
        length, target_length = self.example_lengths[self.example_ids[indices]].T.astype(np.int32)
        return {
            "tokens": padded(inputs, self.framing.pad, self.widths[0]),
            "length": length,
            "targets": padded(targets, self.framing.pad, self.widths[1]),
            "target_length": target_length,
        }


class PackedRows:
    """Several examples a row. `input_segment_ids` and `target_segment_ids` number them from 1.

    Which examples share a row is settled once, by first fit in a shuffled order.
    """

    def __init__(self, rows: TextRows, max_inputs: int, max_targets: int) -> None:
        self._rows, self.widths = rows, (max_inputs, max_targets)
        order = rows.example_ids[shuffled(np.arange(len(rows)), len(rows), seed=0)]
        pack_of, count = np.empty(len(order), np.int64), 0
        open_packs: list[list[int]] = []  # Each one's number, and its room on both sides.
        for place, (inputs, targets) in enumerate(
            map(np.ndarray.tolist, rows.example_lengths[order])
        ):
            pack = next((p for p in open_packs if p[1] >= inputs and p[2] >= targets), None)
            if pack is None:
                pack, count = [count, max_inputs, max_targets], count + 1
                open_packs = [*open_packs[1 - _OPEN_PACKS :], pack]
            pack_of[place], pack[1], pack[2] = pack[0], pack[1] - inputs, pack[2] - targets
        self._examples = order[np.argsort(pack_of, kind="stable")]
        self._starts = np.concatenate([[0], np.bincount(pack_of).cumsum()])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        members = (self._examples[self._starts[n] : self._starts[n + 1]] for n in indices)
        packs = [list(map(self._rows.example, examples)) for examples in members]
        batch = {}
        sides = (
            ("tokens", "length", "input_segment_ids"),
            ("targets", "target_length", "target_segment_ids"),
        )
        for side, (name, length, segment_ids) in enumerate(sides):
            rows = [[token for example in pack for token in example[side]] for pack in packs]
            marks = [[n for n, one in enumerate(pack, 1) for _ in one[side]] for pack in packs]
            batch[name] = padded(rows, self._rows.framing.pad, self.widths[side])
            batch[length] = np.array(list(map(len, rows)), np.int32)
            batch[segment_ids] = padded(marks, 0, self.widths[side])
        return batch


@dataclasses.dataclass(frozen=True)
class Widened:
    """Rows with the columns and widths of a mixture. What they lack is 0.

    Attributes:
        shapes: of one row of each column.
    """

    rows: Rows
    shapes: Mapping[str, tuple[int, ...]]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        batch = {name: np.zeros((len(indices), *s), np.int32) for name, s in self.shapes.items()}
        for name, column in self.rows.take(indices).items():
            batch[name][tuple(map(slice, column.shape))] = column
        return batch

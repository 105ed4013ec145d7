"""A corpus as rows for pretraining."""

import numpy as np
from jaxtyping import Int

from isoflop.data.batching import HostBatch
from isoflop.data.store import Field


class Windows:
    """A corpus cut into rows of `width` tokens.

    With `join_documents`, documents run into each other with nothing between them, as in T5, and
    only the corpus's last row is short. Without, each document starts a new row. With
    `max_tokens`, only that many tokens from the start of the corpus are used.
    """

    def __init__(
        self,
        documents: Field,
        width: int,
        join_documents: bool = True,
        max_tokens: int | None = None,
    ) -> None:
        self._stream, self.width = documents, width
        ends = np.array([documents.total]) if join_documents else documents.lengths().cumsum()
        self._first_token = np.concatenate([[0], ends]).clip(max=max_tokens or documents.total)
        lengths = np.diff(self._first_token)
        self._first_row = np.concatenate([[0], np.cumsum(-(-lengths // width))])

    def __len__(self) -> int:
        return int(self._first_row[-1])

    def take(self, indices: Int[np.ndarray, " batch"]) -> HostBatch:
        document = np.searchsorted(self._first_row, indices, side="right") - 1
        starts = self._first_token[document] + (indices - self._first_row[document]) * self.width
        lengths = np.minimum(self._first_token[document + 1] - starts, self.width)
        tokens = np.zeros((len(indices), self.width), np.int32)
        for row, start, length in zip(tokens, starts.tolist(), lengths.tolist(), strict=True):
            self._stream.read(start, row[:length])
        return {"tokens": tokens, "length": lengths.astype(np.int32)}

    def around(self, index: int, before: int, after: int) -> tuple[Int[np.ndarray, " length"], int]:
        """A row with more of its document on both sides, and where in that the row starts."""
        document = self._document(index)
        first, last = self._first_token[document : document + 2].tolist()
        start = first + (index - int(self._first_row[document])) * self.width
        begin = max(first, start - before)
        tokens = np.empty(min(last, start + self.width + after) - begin, np.int32)
        self._stream.read(begin, tokens)
        return tokens, start - begin

    def rows_of_document(self, index: int) -> range:
        """The rows of the document that row `index` is in."""
        document = self._document(index)
        return range(*self._first_row[document : document + 2].tolist())

    def _document(self, index: int) -> int:
        return int(self._first_row.searchsorted(index, side="right")) - 1

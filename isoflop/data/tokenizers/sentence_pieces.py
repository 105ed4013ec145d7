"""A SentencePiece model, with sentinels and the special tokens that every objective needs."""

import functools
from collections.abc import Mapping
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from isoflop.data.token_ids import NUM_SENTINELS, TokenIds, sentinel_name

# The pieces that seqio appends for `extra_ids=100`. T5X's default model has them in its file.
_SENTINEL_PIECES = [f"▁{sentinel_name(n)}" for n in reversed(range(NUM_SENTINELS))]


def without_sentinels(model: bytes) -> bytes:
    """The model without the 100 sentinels that it may end with. SentencePieces puts them back."""
    if _SENTINEL_PIECES[0][1:].encode() not in model:
        return model
    proto = ModelProto.FromString(model)
    last = [f"▁{piece.piece.removeprefix('▁')}" for piece in proto.pieces[-NUM_SENTINELS:]]
    if last != _SENTINEL_PIECES:
        return model
    del proto.pieces[-NUM_SENTINELS:]
    return proto.SerializeToString()


class SentencePieces:
    """A SentencePiece tokeniser.

    Its ids are the model's own pieces, then 100 sentinels as in T5, then any special token that the
    model lacks.
    """

    marks_word_starts = True

    def __init__(self, model: bytes) -> None:
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        self.count = self._processor.GetPieceSize()
        self.ids = self._lay_out()
        self.special_names: Mapping[int, str] = {
            token: self._processor.IdToPiece(token) if token < self.count else f"[{role.upper()}]"
            for role in ("pad", "eos", "cls", "sep", "mask")
            for token in [getattr(self.ids, role)]
        } | {self.ids.first_sentinel - n: sentinel_name(n) for n in range(NUM_SENTINELS)}

    def encode(self, texts: list[str]) -> list[list[int]]:
        if sum(map(len, texts)) > 100_000:
            return self._processor.Encode(texts, num_threads=-1)
        # Given a list it starts a thread, which costs as much as ten sentences.
        return [self._processor.Encode(text) for text in texts]

    def encode_with_sentinels(self, texts: list[str]) -> list[list[int]]:
        return [self._processor_with_sentinels.Encode(text) for text in texts]

    def encode_words(self, words: list[str]) -> list[list[int]]:
        return self.encode(words)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self._processor.Encode(text, out_type="offset_mapping")
        return encoded["ids"], encoded["offsets"]

    def decode(self, ids: list[int]) -> str:
        return self._processor.Decode(ids)

    def piece(self, token: int) -> str:
        return self._processor.IdToPiece(token).replace("▁", " ")

    @functools.cached_property
    def _processor_with_sentinels(self) -> sentencepiece.SentencePieceProcessor:
        proto = ModelProto.FromString(self._processor.serialized_model_proto())
        if {piece.piece for piece in proto.pieces}.isdisjoint(_SENTINEL_PIECES):
            for name in _SENTINEL_PIECES:
                proto.pieces.add(piece=name, type=ModelProto.SentencePiece.USER_DEFINED)
        return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())

    def _lay_out(self) -> TokenIds:
        processor = self._processor
        special: dict[str, Any] = {"pad": processor.pad_id(), "eos": processor.eos_id()}
        for name in ("cls", "sep", "mask"):
            token = processor.PieceToId(f"[{name.upper()}]")
            special[name] = token if processor.IsControl(token) else -1
        size = self.count + NUM_SENTINELS
        for name in [name for name, token in special.items() if token < 0]:
            special[name] = size
            size += 1
        first_ordinary = next(
            token
            for token in range(self.count)
            if not (processor.IsControl(token) or processor.IsUnknown(token))
        )
        return TokenIds(
            size=size,
            ordinary=(first_ordinary, self.count),
            first_sentinel=self.count + NUM_SENTINELS - 1,
            unk=processor.unk_id(),
            **special,
        )

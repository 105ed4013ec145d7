"""A SentencePiece model, with sentinels and the special tokens that every objective needs."""

from collections.abc import Mapping
from typing import Any

import sentencepiece

from isoflop.data.token_ids import NUM_SENTINELS, TokenIds, sentinel_name


class SentencePieces:
    """Ids are the model's own pieces, then 100 sentinels as in T5, then any token it lacks."""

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
        # Starting threads costs more than a sentence does.
        threads = -1 if sum(map(len, texts)) > 100_000 else 1
        return self._processor.Encode(texts, num_threads=threads)

    def encode_words(self, words: list[str]) -> list[list[int]]:
        return self.encode(words)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self._processor.Encode(text, out_type="offset_mapping")
        return encoded["ids"], encoded["offsets"]

    def decode(self, ids: list[int]) -> str:
        return self._processor.Decode(ids)

    def piece(self, token: int) -> str:
        return self._processor.IdToPiece(token).replace("▁", " ")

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

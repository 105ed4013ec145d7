"""A SentencePiece model, with sentinels and the special tokens that every objective needs."""

import hashlib
from collections.abc import Iterable, Sequence

import sentencepiece
from etils import epath

from isoflop import storage
from isoflop.data.token_ids import NUM_SENTINELS, TokenIds
from isoflop.errors import UserError

FILE_NAME = "vocabulary.model"


class Vocabulary:
    """Text to ids and back.

    Ids are the model's own pieces, then 100 sentinels as in T5, then any special token that the
    model lacks. Text never yields a special id: "[MASK]" in a corpus stays text.
    """

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.fingerprint = hashlib.sha256(model).hexdigest()[:16]
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(model)
        self._num_pieces = self._processor.GetPieceSize()
        self.ids = self._lay_out()
        self._special_names = {
            getattr(self.ids, name): f"[{name.upper()}]"
            for name in ("pad", "eos", "cls", "sep", "mask")
        } | {self.ids.first_sentinel - n: f"<extra_id_{n}>" for n in range(NUM_SENTINELS)}

    @classmethod
    def load(cls, path: storage.PathLike) -> "Vocabulary":
        """Opens a SentencePiece model, or the one in a run folder or a token store."""
        file = storage.path_of(path)
        if file.is_dir():
            file /= FILE_NAME
        if not file.exists():
            raise UserError(f"There is no vocabulary at {file}. `isoflop vocab` trains one.")
        try:
            return cls(file.read_bytes())
        except RuntimeError as error:
            raise UserError(f"{file} is not a SentencePiece model.") from error

    def save(self, folder: epath.Path) -> None:
        storage.write_atomically(folder / FILE_NAME, self.model)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # Starting threads costs more than a sentence does.
        threads = -1 if sum(map(len, texts)) > 100_000 else 1
        return self._processor.Encode(list(texts), num_threads=threads)

    def decode(self, ids: Iterable[int]) -> str:
        """Ids beyond the model's pieces decode as unknown, so that they never pass for nothing."""
        known = [int(i) if i < self._num_pieces else self.ids.unk for i in ids]
        return self._processor.Decode(known)

    def piece(self, token: int) -> str:
        """One token as people read it, with a leading space where it starts a word."""
        if token in self._special_names:
            return f" {self._special_names[token]}"
        if token >= self._num_pieces:
            return f" <unused_{token}>"
        return self._processor.IdToPiece(token).replace("▁", " ")

    def _lay_out(self) -> TokenIds:
        processor = self._processor
        special = {"pad": processor.pad_id(), "eos": processor.eos_id()}
        for name in ("cls", "sep", "mask"):
            token = processor.PieceToId(f"[{name.upper()}]")
            special[name] = token if processor.IsControl(token) else -1
        size = self._num_pieces + NUM_SENTINELS
        for name in [name for name, token in special.items() if token < 0]:
            special[name] = size
            size += 1
        first_ordinary = next(
            token
            for token in range(self._num_pieces)
            if not (processor.IsControl(token) or processor.IsUnknown(token))
        )
        return TokenIds(
            size=size,
            ordinary=(first_ordinary, self._num_pieces),
            first_sentinel=self._num_pieces + NUM_SENTINELS - 1,
            unk=processor.unk_id(),
            **special,
        )

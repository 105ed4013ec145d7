"""Text to ids and back, by a SentencePiece model or by a released model's tokeniser."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from etils import epath

from isoflop import storage
from isoflop.data.token_ids import TokenIds, sentinel_name
from isoflop.data.tokenizers.sentence_pieces import SentencePieces, without_sentinels
from isoflop.errors import UserError

FILE_NAME = "vocabulary.model"


class Pieces(Protocol):
    """A tokeniser. `special_names` spells the ids that text never yields."""

    ids: TokenIds
    special_names: Mapping[int, str]
    count: int  # Ids from here on are no pieces of the tokeniser's own.

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def encode_words(self, words: list[str]) -> list[list[int]]: ...

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]: ...

    def decode(self, ids: list[int]) -> str: ...

    def piece(self, token: int) -> str: ...


class Vocabulary:
    """A tokeniser with its special ids.

        vocabulary = Vocabulary.load("out/mlm")
        (ids,) = vocabulary.encode(["The cook salted the soup."])
        text = vocabulary.decode(ids)

    Attributes:
        model: the bytes of a SentencePiece model, or the JSON of an imported tokeniser.
        ids: its size and its special ids.
    """

    def __init__(self, model: bytes) -> None:
        self.model = model
        self.fingerprint = hashlib.sha256(model).hexdigest()[:16]
        self.pieces: Pieces
        if model.startswith(b"{"):
            from isoflop.data.tokenizers.imported_pieces import ImportedPieces

            self.pieces = ImportedPieces(model)
        else:
            self.pieces = SentencePieces(model)
        self.ids = self.pieces.ids

    @classmethod
    def load(cls, path: storage.PathLike) -> "Vocabulary":
        """Opens a vocabulary's file, or the one in a run folder or a token store."""
        file = storage.path_of(path)
        if stored := file.is_dir():
            file /= FILE_NAME
        if not file.exists():
            raise UserError(f"There is no vocabulary at {file}. `isoflop vocab` trains one.")
        try:
            # A stored one stays as it is, since weights and tokens depend on its layout.
            return cls(file.read_bytes()) if stored else cls.of_model(file.read_bytes())
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"{file} is not a SentencePiece model, nor a vocabulary from `isoflop import`."
            ) from error

    @classmethod
    def of_model(cls, model: bytes) -> "Vocabulary":
        """Opens a model made elsewhere. If it ends with T5's sentinels, they keep their ids."""
        whole = cls(model)
        return cls(without_sentinels(model)) if isinstance(whole.pieces, SentencePieces) else whole

    def save(self, folder: epath.Path) -> None:
        storage.write_atomically(folder / FILE_NAME, self.model)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids. None is special: "[MASK]" in a corpus stays plain text."""
        return self.pieces.encode(list(texts))

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Returns each word's ids as within a sentence. A word with none gets the unknown token."""
        return [pieces or [self.ids.unk] for pieces in self.pieces.encode_words(list(words))]

    def encode_after_word(self, text: str) -> list[int]:
        """Returns the ids of text right after a word, without the space SentencePiece adds."""
        for word in ("the", "0"):
            alone, joined = self.encode([word, word + text])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.encode([text])[0]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the ids, and each one's start and end in the text."""
        return self.pieces.encode_with_offsets(text)

    def encode_with_special(self, text: str) -> list[int]:
        """Like `encode`, but the name of a special token stands for that token."""
        return self._encode_names(text, {n: t for t, n in self.pieces.special_names.items()})

    def encode_with_sentinels(self, texts: Sequence[str]) -> list[list[int]]:
        """Like `encode`, but as in seqio "<extra_id_0>" at the start of a word is a sentinel."""
        if isinstance(self.pieces, SentencePieces):
            return self.pieces.encode_with_sentinels(list(texts))
        first, count = self.ids.first_sentinel, self.ids.num_sentinels
        if not count:
            return self.encode(texts)
        by_name = {sentinel_name(n): first - n for n in range(count)}
        return [self._encode_names(text, by_name) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`. Special and unused ids are not dropped, but named."""
        runs = [
            self.pieces.decode(list(run)) if is_text else "".join(map(self.piece, run))[1:]
            for is_text, run in itertools.groupby(map(int, ids), self._is_text)
        ]
        return " ".join(runs)

    def piece(self, token: int) -> str:
        """Returns one token's text, with a leading space if it starts a word."""
        if self._is_text(token):
            return self.pieces.piece(token)
        return f" {self.pieces.special_names.get(token, f'<unused_{token}>')}"

    def _encode_names(self, text: str, by_name: Mapping[str, int]) -> list[int]:
        parts = re.split(f" ?({'|'.join(map(re.escape, by_name))})", text)
        encoded = self.encode(parts)
        encoded[1::2] = ([by_name[name]] for name in parts[1::2])
        return list(itertools.chain(*encoded))

    def _is_text(self, token: int) -> bool:
        return token < self.pieces.count and token not in self.pieces.special_names

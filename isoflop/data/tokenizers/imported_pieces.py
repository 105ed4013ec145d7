"""A released model's tokeniser (WordPiece, byte-level BPE or unigram), run by `tokenizers`."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import tokenizers

from isoflop.data.token_ids import TokenIds, sentinel_name

FORMAT_VERSION = 1


def serialise(tokenizer: tokenizers.Tokenizer, roles: Mapping[str, str]) -> bytes:
    """Returns the content of a vocabulary.model for a Hugging Face tokeniser.

    `roles` maps any of "pad", "eos", "unk", "cls", "sep" and "mask" to its token.
    """
    tokenizer.no_padding()
    tokenizer.no_truncation()
    content = {
        "format_version": FORMAT_VERSION,
        "roles": dict(sorted(roles.items())),
        "tokenizer": json.loads(tokenizer.to_str()),
    }
    return json.dumps(content, ensure_ascii=False).encode()


def plain_ids(rows: int) -> bytes:
    """Returns a vocabulary.model whose text is ids as numbers, for weights that come with none.

    0 is padding, 1 is EOS and 2 is unknown.
    """
    roles = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
    numbers = {str(n): n for n in range(3, rows)} | {n: i for i, n in enumerate(roles.values())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, roles["unk"]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return serialise(tokenizer, roles)


class ImportedPieces:
    """An imported tokeniser. It gets no extra tokens, since its weights have no rows for them.

    Attributes:
        description: the content of its tokenizer.json.
    """

    def __init__(self, model: bytes) -> None:
        content = json.loads(model)
        if content.get("format_version") != FORMAT_VERSION:
            raise ValueError("unknown format")
        self.description: dict[str, Any] = content["tokenizer"]
        self.roles: dict[str, str] = content["roles"]
        whole = tokenizers.Tokenizer.from_str(json.dumps(self.description))
        by_name = whole.get_vocab()
        self.count = max(by_name.values()) + 1
        self.special_names: Mapping[int, str] = {
            token: added.content
            for token, added in whole.get_added_tokens_decoder().items()
            if added.special
        } | {by_name[name]: name for name in self.roles.values()}
        self.ids = self._lay_out(by_name)
        self._tokenizer = self._without_special_tokens()

    def encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [text.ids for text in encoded]

    def encode_words(self, words: list[str]) -> list[list[int]]:
        return self.encode([f" {word}" for word in words])  # BPE spells the space before a word.

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        return encoded.ids, encoded.offsets

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def piece(self, token: int) -> str:
        once = self.decode([token])
        return self.decode([token, token])[len(once) :]  # The first of a text loses its space.

    def _without_special_tokens(self) -> tokenizers.Tokenizer:
        """Returns a tokeniser that reads a special token's name, such as "<pad>", as plain text."""
        model = dict(self.description["model"])
        if isinstance(model["vocab"], list):
            # A unigram model would find "<pad>" in text. It is never given a word with a space.
            model["vocab"] = [
                [f"{piece} " if token in self.special_names else piece, score]
                for token, (piece, score) in enumerate(model["vocab"])
            ]
        ordinary = [added for added in self.description["added_tokens"] if not added["special"]]
        kept = self.description["added_tokens"] if ordinary else []  # Ids follow from the order.
        tokenizer = tokenizers.Tokenizer.from_str(
            json.dumps(self.description | {"model": model, "added_tokens": kept})
        )
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _lay_out(self, by_name: Mapping[str, int]) -> TokenIds:
        found = {role: by_name[name] for role, name in self.roles.items()}
        eos = found.get("eos", found.get("sep"))
        if eos is None:
            raise ValueError("no token ends a text")
        special = dict.fromkeys(("pad", "eos", "unk", "cls", "sep"), eos) | found
        edges = [-1, *sorted(self.special_names), self.count]
        before, after = max(itertools.pairwise(edges), key=lambda gap: gap[1] - gap[0])
        first = by_name.get(sentinel_name(0), 0)
        framing = self.description.get("post_processor") or {}
        return TokenIds(
            size=self.count,
            ordinary=(before + 1, after),
            first_sentinel=first,
            num_sentinels=next(
                n for n in itertools.count() if by_name.get(sentinel_name(n)) != first - n
            ),
            mask=special.pop("mask", None),
            doubled_sep=framing.get("type") == "RobertaProcessing",
            **special,
        )

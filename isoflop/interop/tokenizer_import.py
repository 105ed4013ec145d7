"""Finds the vocabulary in a Transformers folder."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from etils import epath
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from isoflop.data.tokenizers import imported_pieces
from isoflop.data.vocabulary import FILE_NAME, Vocabulary
from isoflop.errors import UserError
from isoflop.interop.family import Family
from isoflop.interop.transformers_files import read_json

_ROLES = ("pad", "eos", "unk", "cls", "sep", "mask")


def read_vocabulary(folder: epath.Path, family: Family, rows: int) -> Vocabulary:
    """Returns the vocabulary of a model of this `family`, whose embedding table has `rows` rows."""
    if (folder / FILE_NAME).exists():  # isoflop exported this folder.
        return Vocabulary.load(folder)
    options: dict[str, Any] = {}
    for file in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        options |= read_json(file) if file.exists() else {}
    tokenizer = _read_tokenizer(folder, family, options)

    if family.model_type == "t5" and (folder / "spiece.model").exists():
        # T5 was trained on SentencePiece's own output, which tokenizer.json only imitates.
        original = Vocabulary.load(folder / "spiece.model")
        unextended = not tokenizer or tokenizer.get_vocab_size() == original.ids.first_sentinel + 1
        if unextended and original.ids.size <= rows:
            return original
    if tokenizer is None:
        raise UserError(
            f"{folder} has no tokenizer.json. Save the tokeniser there with Transformers' "
            "save_pretrained, or pass --vocabulary."
        )
    given = {role: options.get(f"{role}_token") or family.tokens.get(role) for role in _ROLES}
    names = {role: t["content"] if isinstance(t, dict) else t for role, t in given.items() if t}
    roles = {role: name for role, name in names.items() if tokenizer.token_to_id(name) is not None}
    if not roles.keys() & {"eos", "sep"}:
        raise UserError(f"The tokeniser in {folder} has no token to end a text with.")
    return Vocabulary(imported_pieces.serialise(tokenizer, roles))


def _read_tokenizer(
    folder: epath.Path, family: Family, options: Mapping[str, Any]
) -> tokenizers.Tokenizer | None:
    readers = {
        "wordpiece": (["vocab.txt"], _wordpiece),
        "byte_bpe": (["vocab.json", "merges.txt"], _byte_bpe),
    }
    whole = ["tokenizer.json"], lambda file, **_: tokenizers.Tokenizer.from_file(file)
    for names, build in filter(None, (whole, readers.get(family.tokenizer))):
        if all((folder / name).exists() for name in names):
            files = [str(folder / name) for name in names]
            try:
                return build(*files, options=options, tokens=family.tokens)  # type: ignore[operator]
            except Exception as error:  # `tokenizers` raises nothing narrower.
                raise UserError(f"{' or '.join(files)} is cut short or damaged: {error}") from error
    return None


def _wordpiece(
    file: str, *, options: Mapping[str, Any], tokens: Mapping[str, str]
) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(models.WordPiece.from_file(file, unk_token=tokens["unk"]))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _byte_bpe(
    pieces: str, merges: str, *, options: Mapping[str, Any], tokens: Mapping[str, str]
) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(models.BPE.from_file(pieces, merges))
    spaced = options.get("add_prefix_space", False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    tokenizer.decoder = decoders.ByteLevel()
    if "cls" in tokens:
        sep, cls = ((tokens[role], tokenizer.get_vocab()[tokens[role]]) for role in ("sep", "cls"))
        tokenizer.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=spaced)
    return tokenizer

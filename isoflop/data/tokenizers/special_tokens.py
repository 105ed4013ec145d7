"""Finds a Hugging Face tokeniser's special tokens, and adds those that an objective may need."""

import json
from collections.abc import Mapping

from tokenizers import AddedToken, Tokenizer, decoders, models

from isoflop.data.token_ids import NUM_SENTINELS, SENTINEL_NAME

# What tokenisers call each role. A token that is added gets the first name.
_USUAL_NAMES = {
    "pad": ("<pad>", "[PAD]", "<|pad|>", "<|padding|>"),
    "eos": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]"),
    "unk": ("<unk>", "[UNK]"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}
_OTHER_SENTINEL_NAME = "<sentinel_{}>"


def usual_roles(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the roles that tokens have by their names. A BPE may learn "<s>" as mere text."""
    if isinstance(tokenizer.model, models.BPE):
        names = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    else:
        names = set(tokenizer.get_vocab())
    roles = {
        role: name for role, usual in _USUAL_NAMES.items() for name in usual[::-1] if name in names
    }
    unknown = getattr(tokenizer.model, "unk_token", None) or ""
    return roles | ({"unk": unknown} if tokenizer.token_to_id(unknown) is not None else {})


def add_missing(tokenizer: Tokenizer, roles: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """Adds a token for each role that has none, then sentinels, after the tokeniser's own ids.

    Returns the roles, and the pattern of the sentinels' names. BERT's [SEP] serves as its EOS.
    """
    ended = {"eos": roles["sep"]} if "sep" in roles else {}
    roles = {role: usual[0] for role, usual in _USUAL_NAMES.items()} | ended | dict(roles)
    new = [name for name in roles.values() if tokenizer.token_to_id(name) is None]
    own = [tokenizer.token_to_id(SENTINEL_NAME.format(n)) for n in range(NUM_SENTINELS)]
    pattern = SENTINEL_NAME
    if own[0] is None or own != list(range(own[0], own[0] - NUM_SENTINELS, -1)):
        # Objectives count down from the first, and a tokeniser's own may be fewer or count up.
        pattern = SENTINEL_NAME if own == [None] * NUM_SENTINELS else _OTHER_SENTINEL_NAME
        new += map(pattern.format, reversed(range(NUM_SENTINELS)))
    # As with RoBERTa's <mask>, a token stands for a word together with the space before it.
    tokenizer.add_special_tokens([AddedToken(name, lstrip=True, normalized=False) for name in new])
    return roles, pattern


def mend(tokenizer: Tokenizer) -> None:
    """Turns BPE's dropout off, and supplies a missing decoder, which tells where words start."""
    if isinstance(model := tokenizer.model, models.BPE):
        model.dropout = None
    if tokenizer.decoder is not None:
        return
    splitting = json.loads(tokenizer.to_str())["pre_tokenizer"] or {}
    steps = {step.get("type"): step for step in splitting.get("pretokenizers", [splitting])}
    if "ByteLevel" in steps:
        tokenizer.decoder = decoders.ByteLevel()
    elif "Metaspace" in steps:
        tokenizer.decoder = decoders.Metaspace(steps["Metaspace"]["replacement"])
    elif prefix := getattr(model, "continuing_subword_prefix", None):
        tokenizer.decoder = decoders.WordPiece(prefix, cleanup=False)
    elif suffix := getattr(model, "end_of_word_suffix", None):
        tokenizer.decoder = decoders.BPEDecoder(suffix)

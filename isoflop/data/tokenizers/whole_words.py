"""A stand-in for a vocabulary, to measure text with before there is one."""

from collections.abc import Iterable

import tokenizers

from isoflop.data.tokenizers.imported_pieces import serialise

_ROLES = {
    "pad": "[PAD]", "eos": "</s>", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]",
}  # fmt: skip


def model_for(texts: Iterable[str]) -> bytes:
    """Returns a vocabulary.model with each word, punctuation mark and Chinese character there."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token=_ROLES["unk"]))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(clean_text=False, lowercase=False)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=2**30, special_tokens=[*_ROLES.values()], show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return serialise(tokenizer, _ROLES)

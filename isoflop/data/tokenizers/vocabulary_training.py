"""Trains a SentencePiece vocabulary on a bounded, repeatable sample of one corpus or several."""

import dataclasses
import hashlib
import heapq
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from isoflop.data.token_ids import NUM_SENTINELS, TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.settings import Settings

logger = logging.getLogger(__name__)

VocabularyKind = Literal["unigram", "bpe", "bytes"]
BYTE_VOCABULARY_SIZE = 6 + 256 + NUM_SENTINELS  # Special tokens, bytes and sentinels.

# The trainer skips inputs over 4,192 bytes, and a character takes at most four.
_PASSAGE = re.compile(r"\S(?:.{0,998}\S)?(?=\s|$)|\S{1,1000}")
_SAMPLE_CHARACTERS_PER_ID = 2_000
_MOST_SAMPLE_CHARACTERS = 50_000_000  # The trainer needs about 30 bytes for each.
_CONTROL_SYMBOLS = ["[CLS]", "[SEP]", "[MASK]"]
# The trained scores depend on how the work is split, so this is not the machine's core count.
_THREADS = 8


@dataclasses.dataclass(frozen=True)
class VocabularyRecipe(Settings):
    """How to make a vocabulary.

    Attributes:
        size: ids in all, special tokens and sentinels included.
        kind: "bytes" has one id for each byte and learns nothing, so the rest does not apply.
        byte_fallback: spell rare characters as their bytes, so that nothing is unknown.
        sample_characters: what training holds in memory. By default 2,000 for each id, up to 5e7.
    """

    size: int = 32_100
    kind: VocabularyKind = "unigram"
    byte_fallback: bool = True
    sample_characters: int | None = None

    def check(self) -> None:
        self.require_positive("sample_characters")


def train_vocabulary(
    sources: Sequence[tuple[Iterable[str], float]], recipe: VocabularyRecipe
) -> Vocabulary:
    """Returns a new vocabulary, trained on a sample of the sources.

    Args:
        sources: pairs of documents and a weight, which is their share of the sample's characters.
    """
    if recipe.kind == "bytes":
        return _byte_vocabulary()
    size, ids = recipe.size, TokenIds.of_size(recipe.size)
    reserved = ids.ordinary[0] + 256 * recipe.byte_fallback + NUM_SENTINELS
    if size <= reserved:
        raise UserError(
            f"VOCABULARY_SIZE is {size}, but special tokens, bytes and sentinels alone take "
            f"{reserved} ids. Raise it."
        )
    logger.info("Training a vocabulary of %s ids", f"{size:,}")
    by_default = min(size * _SAMPLE_CHARACTERS_PER_ID, _MOST_SAMPLE_CHARACTERS)
    sample = weighted_sample(sources, recipe.sample_characters or by_default)
    # A model records the options that it was given, so the default must stay unsaid.
    kind: dict[str, Any] = {"model_type": "bpe"} if recipe.kind == "bpe" else {}
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=iter(sample),
            model_writer=model,
            vocab_size=size - NUM_SENTINELS,
            byte_fallback=recipe.byte_fallback,
            pad_id=ids.pad,
            eos_id=ids.eos,
            unk_id=ids.unk,
            bos_id=-1,
            control_symbols=_CONTROL_SYMBOLS,
            num_threads=_THREADS,
            minloglevel=2,
            **kind,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(_explain(str(error), size)) from error
    return Vocabulary(_with_round_scores(model.getvalue()))


def _with_round_scores(model: bytes) -> bytes:
    """Makes sums of scores exact, so that "o oo" or "oo o" is not left to rounding.

    SentencePiece adds in 32 bits and Transformers in 64, and they would choose differently.
    """
    proto = ModelProto.FromString(model)
    for piece in proto.pieces:
        piece.score = round(piece.score * 256) / 256
    return proto.SerializeToString()


def _byte_vocabulary() -> Vocabulary:
    """A model with no pieces and no normalisation, so that every character falls back to bytes."""
    model, kinds = ModelProto(), ModelProto.SentencePiece
    spec, normaliser = model.trainer_spec, model.normalizer_spec
    spec.model_type, spec.byte_fallback = TrainerSpec.BPE, True
    normaliser.add_dummy_prefix = False
    normaliser.remove_extra_whitespaces = False
    normaliser.escape_whitespaces = False
    for name in ("<pad>", "</s>", "<unk>", *_CONTROL_SYMBOLS):
        model.pieces.add(piece=name, type=kinds.UNKNOWN if name == "<unk>" else kinds.CONTROL)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
    return Vocabulary(model.SerializeToString())


def weighted_sample(sources: Sequence[tuple[Iterable[str], float]], characters: int) -> list[str]:
    """Returns passages of up to `characters` in all, in the ratio of the sources' weights.

    If one source is too small for its share, all shares shrink, so that the ratio holds.
    """
    total = sum(weight for _, weight in sources)
    shares = [(_sample(_passages(texts), characters * w / total), w) for texts, w in sources]
    if len(shares) == 1:
        return shares[0][0]
    per_weight = min(sum(map(len, passages)) / weight for passages, weight in shares)
    if per_weight * total < characters / 2:
        logger.warning(
            "To keep the ratio of the weights, the sample has only %s characters. The corpus "
            "with the least text for its weight limits it.",
            f"{round(per_weight * total):,}",
        )
    return [p for passages, weight in shares for p in _sample(passages, round(per_weight * weight))]


def _passages(documents: Iterable[str]) -> Iterator[str]:
    """Lines, with long ones cut between words."""
    for document in documents:
        yield from _PASSAGE.findall(document)


def _sample(passages: Iterable[str], max_characters: float) -> list[str]:
    """The distinct passages with the highest hashes: uniform, and the same in any order."""
    kept: list[tuple[bytes, str]] = []
    seen: set[bytes] = set()
    floor, characters = b"", 0
    for passage in passages:
        rank = hashlib.blake2b(passage.encode(), digest_size=8).digest()
        if rank <= floor or rank in seen:
            continue
        heapq.heappush(kept, (rank, passage))
        seen.add(rank)
        characters += len(passage)
        while characters > max_characters:
            floor, dropped = heapq.heappop(kept)
            seen.remove(floor)
            characters -= len(dropped)
    return [passage for _, passage in sorted(kept)]


def _explain(complaint: str, size: int) -> str:
    if most := re.search(r"set it to a value <= (\d+)", complaint):
        return (
            f"The corpus is too small for a vocabulary of {size} ids. Add text, set "
            f"VOCABULARY_SIZE to {int(most[1]) + NUM_SENTINELS} or less, or name a VOCABULARY."
        )
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", complaint):
        return (
            f"The corpus has too many different characters for a vocabulary of {size} ids. "
            f"Set VOCABULARY_SIZE to more than {int(least[1]) + NUM_SENTINELS}."
        )
    return f"SentencePiece could not train a vocabulary of {size} ids on this corpus: {complaint}"

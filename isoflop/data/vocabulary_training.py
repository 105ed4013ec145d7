"""Trains a SentencePiece vocabulary on a bounded, repeatable sample of a corpus."""

import hashlib
import heapq
import io
import re
from collections.abc import Iterable, Iterator

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from isoflop.data.token_ids import NUM_SENTINELS, TokenIds
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError

# The trainer skips inputs over 4,192 bytes, and a character takes at most four.
_PASSAGE = re.compile(r"\S(?:.{0,998}\S)?(?=\s|$)|\S{1,1000}")
_SAMPLE_CHARACTERS_PER_ID = 2_000
# The trained scores depend on how the work is split, so this is not the machine's core count.
_THREADS = 8


def train_vocabulary(documents: Iterable[str], size: int) -> Vocabulary:
    """Returns a unigram vocabulary of `size` ids in all, with byte fallback."""
    ids = TokenIds.of_size(size)
    reserved = ids.ordinary[0] + 256 + NUM_SENTINELS
    if size <= reserved:
        raise UserError(
            f"VOCABULARY_SIZE is {size}, but special tokens, bytes and sentinels alone take "
            f"{reserved} ids. Raise it."
        )
    sample = _sample(_passages(documents), size * _SAMPLE_CHARACTERS_PER_ID)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=iter(sample),
            model_writer=model,
            vocab_size=size - NUM_SENTINELS,
            byte_fallback=True,
            pad_id=ids.pad,
            eos_id=ids.eos,
            unk_id=ids.unk,
            bos_id=-1,
            control_symbols=["[CLS]", "[SEP]", "[MASK]"],
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(_explain(str(error), size)) from error
    return Vocabulary(_with_round_scores(model.getvalue()))


def _with_round_scores(model: bytes) -> bytes:
    """Makes sums of scores exact, so that "o oo" or "oo o" is not left to rounding.

    SentencePiece adds in 32 bits and Transformers in 64, and they would choose differently.
    """
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    for piece in proto.pieces:
        piece.score = round(piece.score * 256) / 256
    return proto.SerializeToString()


def _passages(documents: Iterable[str]) -> Iterator[str]:
    """Lines, with long ones cut between words."""
    for document in documents:
        yield from _PASSAGE.findall(document)


def _sample(passages: Iterable[str], max_characters: int) -> list[str]:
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

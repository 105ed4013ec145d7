"""How much of a benchmark's validation set a corpus holds, word for word."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from isoflop.corpus.reading_ease import words_of

Ngram = tuple[str, ...]

_SAMPLES = 3


def ngrams(words: Sequence[str], size: int) -> Iterator[Ngram]:
    return zip(*(words[start:] for start in range(size)), strict=False)


class ValidationSet:
    """Case and punctuation are ignored, since benchmarks often come tokenised.

    Attributes:
        queries: its n-grams of `size` words, and its single words.
    """

    def __init__(self, examples: Iterable[Sequence[str]], size: int) -> None:
        """`examples` gives each example's passages. No n-gram spans two of them."""
        self._examples: list[set[Ngram]] = []
        self._words: set[str] = set()
        for passages in examples:
            texts = list(map(words_of, passages))
            self._examples.append({ngram for words in texts for ngram in ngrams(words, size)})
            self._words.update(*texts)
        self._ngrams: set[Ngram] = set().union(*self._examples)
        self._size = size
        self.queries: Set[Ngram | str] = self._ngrams | self._words

    def overlap(self, found: Set[Ngram | str]) -> dict[str, Any]:
        """`found` is what the corpus holds of `queries`. Shares are from 0 to 1."""
        seen = [min(own) for example in self._examples if (own := example & found)]
        return {
            "ngram": self._size,
            "examples": len(self._examples),
            "examples_too_short": sum(not example for example in self._examples),
            "examples_seen": len(seen),
            "ngram_overlap": len(self._ngrams & found) / max(1, len(self._ngrams)),
            "word_overlap": len(self._words & found) / max(1, len(self._words)),
            "samples": [" ".join(ngram) for ngram in seen[:_SAMPLES]],
        }

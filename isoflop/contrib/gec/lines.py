"""Corrects lines of text with something that corrects sentences of words."""

from collections.abc import Callable, Sequence

from isoflop.contrib.gec.edits import plain_text
from isoflop.contrib.gec.maxmatch import Words
from isoflop.extend.data import split_sentences

Correct = Callable[[Sequence[Words]], Sequence[Words]]


def corrected_lines(lines: Sequence[str], correct: Correct, tokenised: bool) -> list[str]:
    """A tokenised line is one sentence, and any other may be a paragraph."""
    paragraphs = [[line] if tokenised else split_sentences(line) for line in lines]
    texts = [text for paragraph in paragraphs for text in paragraph]
    sentences = [tuple(t.split() if tokenised else plain_text.split_words(t)) for t in texts]
    mended = (
        plain_text.with_words(*each, tokenised)
        for each in zip(texts, sentences, correct(sentences), strict=True)
    )
    return ["".join(next(mended) for _ in paragraph) for paragraph in paragraphs]

"""From text to the two segments that an encoder reads."""

import random
import re

import jax
import numpy as np
import pytest
from scipy import stats

from isoflop.data.rows.annotated_windows import blank_batch, corpus_rows
from isoflop.data.rows.boundaries import Boundaries
from isoflop.data.store import Field
from isoflop.errors import UserError
from isoflop.models import KeyStream
from isoflop.objectives import corruption, sentence_pairs
from tests import tiny

WIDTH = 64


@pytest.fixture(scope="module")
def documents():
    """Each sentence says which it is, of which document."""
    draw = random.Random(0)
    return [
        " ".join(
            f"D{d} S{s}{' and Dr. X' * draw.randrange(2)}{draw.choice('.!?')}"
            for s in range(draw.randint(1, 20))
        )
        for d in range(150)
    ]


def rows_of(documents, vocabulary, columns):
    return corpus_rows(Field.of(vocabulary.encode(documents)), vocabulary, WIDTH, columns)


def segments(documents, vocabulary, pairing):
    """For each row that is asked about: whether it was altered, and its segments' sentences."""
    columns = sentence_pairs.columns(pairing)
    rows = rows_of(documents, vocabulary, columns)
    batch = rows.take(np.arange(len(rows)))
    blank = blank_batch(len(rows), WIDTH, columns)
    assert jax.tree.map(jax.typeof, batch) == jax.tree.map(jax.typeof, blank)

    @tiny.quickly_compiled
    def framed(batch):
        pair = sentence_pairs.paired(batch, pairing, KeyStream(tiny.keys(len(rows))))
        return corruption.frame(pair.batch, vocabulary.ids, True), pair.altered, pair.asked

    text, altered, asked = jax.device_get(framed(batch))
    assert not (altered & ~asked).any()
    assert not asked[batch["sentence_starts"].sum(axis=1) <= 1].any()
    assert (text.word_starts == Boundaries(vocabulary).word_starts(text.tokens))[text.text].all()
    found = []
    for row in np.flatnonzero(asked):
        both = []
        for segment in (0, 1):
            said = vocabulary.decode(
                text.tokens[row][text.text[row] & (text.segments[row] == segment)]
            )
            sentence = r"D(\d+) S(\d+)(?: and Dr\. X)?[.!?] ?"
            assert re.fullmatch(f"({sentence})+", said), said
            both.append([(int(d), int(s)) for d, s in re.findall(sentence, said)])
        found.append((altered[row], *both))
    assert len(found) > len(rows) / 2
    return found


def consecutive(sentences):
    document, first = sentences[0]
    return sentences == [(document, first + n) for n in range(len(sentences))]


def half_are_altered(found):
    return stats.binomtest(sum(int(altered) for altered, *_ in found), len(found)).pvalue > 0.01


def test_sentence_order_swaps_whole_sentences_half_of_the_time(documents, vocabulary):
    found = segments(documents, vocabulary, "order")
    assert all(consecutive(b + a if swapped else a + b) for swapped, a, b in found)
    assert half_are_altered(found)


def test_the_next_sentences_are_from_another_document_half_of_the_time(documents, vocabulary):
    found = segments(documents, vocabulary, "next")
    for altered, first, second in found:
        assert consecutive(first) & consecutive(second)
        assert first[0][0] != second[0][0] if altered else consecutive(first + second)
    assert half_are_altered(found)


def test_consecutive_segments_are_never_altered(documents, vocabulary):
    found = segments(documents, vocabulary, "consecutive")
    assert all(consecutive(a + b) and not altered for altered, a, b in found)


def test_one_document_has_no_other(documents, vocabulary):
    with pytest.raises(UserError, match="this text is one document"):
        rows_of([" ".join(documents)], vocabulary, sentence_pairs.columns("next"))


def test_a_sentence_longer_than_a_row_is_cut_and_not_lost(vocabulary):
    (tokens,) = vocabulary.encode(text := ["and so on " * 60])
    rows = rows_of(text, vocabulary, {"sentence_starts"})
    batch = rows.take(np.arange(len(rows)))
    assert batch["tokens"][np.arange(WIDTH) < batch["length"][:, None]].tolist() == tokens
    assert np.flatnonzero(batch["sentence_starts"]).tolist() == [0]


def test_words_start_at_spaces_and_punctuation(vocabulary):
    (tokens,) = map(np.array, vocabulary.encode(["Unheard-of naïve 日本語, quite so."]))
    words = np.split(tokens, np.flatnonzero(Boundaries(vocabulary).word_starts(tokens))[1:])
    assert [
        vocabulary.decode(word) for word in words
    ] == "Unheard -of naïve 日 本 語 , quite so .".split()


def test_drawn_tokens_follow_the_corpus(vocabulary):
    corpus = Field.of([[10] * 5 + [20] * 2 + [30]] * 400)
    rows = corpus_rows(corpus, vocabulary, 30, {"drawn_tokens"})
    drawn = rows.take(np.arange(len(rows)))["drawn_tokens"]
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == [10, 20, 30]
    assert stats.chisquare(counts, np.array([5, 2, 1]) / 8 * drawn.size).pvalue > 0.001

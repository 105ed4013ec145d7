import itertools

import numpy as np
import pytest

from isoflop.data.rows.examples import segment_rows
from isoflop.data.rows.framing import Framing
from isoflop.data.rows.text_to_text import TextRows
from isoflop.data.rows.truncation import truncate_longest_first
from isoflop.errors import UserError
from isoflop.tasks.kinds.tagging import word_rows
from isoflop.tasks.training_data import target_length
from tests import tiny
from tests.tiny import IDS

CLS, SEP, EOS = IDS.cls, IDS.sep, IDS.eos


@pytest.fixture
def stored(tmp_path):
    def store(*records):
        return tiny.store_of(tmp_path, records)

    return store


def test_the_longer_segment_is_cut_and_the_cut_is_counted(stored):
    store = stored(
        {"first": [10, 11, 12, 13, 14, 15], "second": [20, 21], "labels": [1]},
        {"first": [10], "second": [20], "labels": [0]},
    )
    rows = segment_rows(store, Framing.of(IDS, with_cls=True), 8)
    assert rows.columns["tokens"].tolist() == [
        [CLS, 10, 11, 12, SEP, 20, 21, SEP],
        [CLS, 10, SEP, 20, SEP, 0, 0, 0],
    ]
    assert rows.columns["segments"].tolist() == [[0, 0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0, 0]]
    assert np.count_nonzero(rows.tokens_cut) == 1


def test_a_pair_is_truncated_as_by_berts_loop():
    for first, second, room in itertools.product(range(9), range(9), range(2, 12)):
        a, b = list(range(first)), list(range(second))
        found = truncate_longest_first([np.array(a), np.array(b)], room)
        while len(a) + len(b) > room:
            (a if len(a) > len(b) else b).pop()
        assert [text.tolist() for text in found] == [a, b]


def test_a_long_sentence_is_split_between_words_and_loses_none(stored):
    pieces = [10, 11, 12, 13, 14, 15, 16, 17, 18]
    store = stored({"first": pieces, "word_starts": [0, 2, 4, 8], "labels": [5, 6, 7, 8]})
    rows = word_rows(store, Framing.of(IDS, with_cls=False), 4)
    columns = rows.columns
    assert columns["tokens"].tolist() == [
        [10, 11, EOS, 0],
        [12, 13, EOS, 0],
        [14, 15, 16, EOS],
        [17, 18, EOS, 0],
    ]
    assert columns["labels"][columns["labels"] >= 0].tolist() == [5, 6, 7, 8]
    assert rows.example_ids.tolist() == [0, 0, 0, 0]


def test_inputs_keep_their_eos_and_labels_are_never_cut(stored):
    store = stored({"inputs": [10, 11, 12, 13, 14], "targets": [20, 21], "not_a_target": []})
    rows = TextRows(store, Framing.of(IDS, with_cls=False), EOS, 4, 3)
    batch = rows.take(np.array([0]))
    assert batch["tokens"].tolist() == [[10, 11, 12, EOS]]
    assert (batch["targets"].tolist(), rows.tokens_cut.tolist()) == ([[20, 21, EOS]], [2])
    store.about |= {"name": "t", "kind": "classification"}
    with pytest.raises(UserError, match="A label of t takes 3 tokens"):
        target_length([store], 2)


def test_swapped_pairs_are_learned_both_ways(stored):
    store = stored({"first": [10], "second": [20, 21], "labels": [1]})
    rows = segment_rows(store, Framing.of(IDS, with_cls=True), 6, swap=True).columns
    assert rows["tokens"].tolist() == [[CLS, 10, SEP, 20, 21, SEP], [CLS, 20, 21, SEP, 10, SEP]]
    assert rows["labels"].tolist() == [1, 1]

import hashlib
import itertools
import json
import os

import hypothesis
import numpy as np
import pytest
from etils import epath
from hypothesis import strategies as st
from scipy import stats

from isoflop.data.batching import (
    ArrayRows,
    Mixture,
    most_repeats,
    ordered_batches,
    prefetch,
    training_batches,
)
from isoflop.data.rows.windows import Windows
from isoflop.data.shuffle import shuffled
from isoflop.data.store import TokenStore
from isoflop.errors import UserError
from tests import tiny

DOCUMENTS = st.lists(st.lists(st.integers(0, 70_000), max_size=12), min_size=1, max_size=12)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    def store(documents, values_per_shard=7):
        records = ({"tokens": document} for document in documents)
        return tiny.store_of(tmp_path_factory.mktemp("store"), records, values_per_shard)

    return store


def real_rows(batch):
    return [row[:n].tolist() for row, n in zip(batch["tokens"], batch["length"], strict=True)]


@hypothesis.given(DOCUMENTS)
def test_records_come_back_across_shards(stored, documents):
    assert [row.tolist() for row in stored(documents)["tokens"]] == documents


@hypothesis.given(DOCUMENTS, st.integers(1, 9), st.booleans())
def test_windows_hold_every_token_once(stored, documents, width, join):
    windows = Windows(stored(documents)["tokens"], width, join)
    texts = [list(itertools.chain(*documents))] if join else documents
    expected = [text[n : n + width] for text in texts for n in range(0, len(text), width)]
    assert real_rows(windows.take(np.arange(len(windows)))) == expected


def test_the_fingerprint_follows_the_records(stored):
    same, again, regrouped = stored([[1, 2], [3]]), stored([[1, 2], [3]]), stored([[1], [2, 3]])
    assert same.fingerprint == again.fingerprint != regrouped.fingerprint


@hypothesis.given(DOCUMENTS, st.integers(1, 40))
def test_the_fingerprint_hashes_the_records_however_they_are_sharded(stored, documents, size):
    values = np.array(list(itertools.chain(*documents)), "<i4")
    offsets = np.cumsum([0, *map(len, documents)], dtype="<i8")
    expected = hashlib.sha256(b"tokens" + values.tobytes() + offsets.tobytes()).hexdigest()[:16]
    assert stored(documents, size).fingerprint == expected


def test_a_store_holds_more_than_2_to_the_32_tokens_in_more_shards_than_open_files(tmp_path):
    shards, size = 1030, 2**22
    tokens = np.arange(size, dtype=np.int32)
    np.save(tmp_path / "00000.tokens.npy", tokens)
    np.save(tmp_path / "00000.tokens.offsets.npy", [0, size - 2, size])
    for shard, kind in itertools.product(range(1, shards), ("tokens", "tokens.offsets")):
        os.link(tmp_path / f"00000.{kind}.npy", tmp_path / f"{shard:05d}.{kind}.npy")
    manifest = {"format_version": 1, "fingerprint": "", "about": {}, "fields": ["tokens"]}
    layout = {"shards": [{"records": 2}] * shards}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | layout))

    open_before = len(os.listdir("/dev/fd"))
    field = TokenStore(epath.Path(tmp_path))["tokens"]
    assert field.total == shards * size > 2**32
    assert field[2 * shards - 1].tolist() == [size - 2, size - 1]
    windows = Windows(field, 7)
    rows = np.append(shuffled(np.arange(3000), len(windows) - 1, 0), 2**32 // 7)
    assert (rows * 7 > 2**32).any()
    assert (windows.take(rows)["tokens"] == (rows[:, None] * 7 + np.arange(7)) % size).all()
    assert len(os.listdir("/dev/fd")) - open_before < 200


@hypothesis.given(DOCUMENTS, st.integers(1, 9), st.booleans(), st.integers(1, 60))
def test_a_cut_corpus_has_exactly_its_first_tokens(stored, documents, width, join, count):
    windows = Windows(stored(documents)["tokens"], width, join, max_tokens=count)
    rows = real_rows(windows.take(np.arange(len(windows))))
    assert list(itertools.chain(*rows)) == list(itertools.chain(*documents))[:count]
    assert all(rows)


def test_a_mixture_keeps_its_ratio_and_repeats_no_row_before_its_source_is_used_up():
    sizes, weights = (1000, 30, 7), (10, 3, 1)
    tables = [ArrayRows({"length": 10_000 * n + np.arange(size)}) for n, size in enumerate(sizes)]
    mixture = Mixture(tables, weights)

    def drawn(start, count):
        batches = itertools.islice(training_batches(mixture, 14, 0, start), count)
        return np.concatenate([batch["length"] for batch in batches])

    rows = drawn(0, 210)
    assert (drawn(100, 110) == rows[1400:]).all()
    for number, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        own = rows // 10_000 == number
        assert np.abs(own.cumsum() - np.arange(1, 2941) * weight / 14).max() <= 2
        epochs = (rows[own] % 10_000)[: 2 * size].reshape(2, size)
        assert (np.sort(epochs) == np.arange(size)).all()
    assert most_repeats(mixture, 2940) == pytest.approx(210 / 7)


def test_a_damaged_shard_is_named(stored):
    store = stored([[1, 2, 3]])
    shard = store.folder / "00000.tokens.npy"
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(UserError, match=r"00000\.tokens\.npy is damaged"):
        store["tokens"]


def test_a_newer_format_is_refused(stored):
    manifest = stored([[1]]).folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        TokenStore(manifest.parent)


@hypothesis.given(st.integers(1, 3000), st.integers(0, 2**31 - 1))
def test_every_epoch_is_a_permutation(size, seed):
    epochs = shuffled(np.arange(2 * size), size, seed).reshape(2, size)
    assert (np.sort(epochs) == np.arange(size)).all()


def test_the_shuffle_is_uniform_and_new_each_epoch():
    epochs = shuffled(np.arange(4000 * 10), 10, seed=0).reshape(-1, 10)
    pairs = np.bincount(epochs[:, 0] * 10 + epochs[:, 1], minlength=100).reshape(10, 10)
    assert stats.chisquare(pairs[~np.eye(10, dtype=bool)]).pvalue > 0.001


def test_the_shuffle_reaches_past_32_bits():
    assert 2**32 < shuffled(np.arange(100), 2**40, seed=0).max() < 2**40


def test_a_restart_sees_the_batches_of_an_unbroken_run():
    table = ArrayRows({"length": np.arange(50)})

    def rows(seed, start, count):
        batches = itertools.islice(training_batches(table, 4, seed, start), count)
        return [batch["length"].tolist() for batch in batches]

    assert rows(3, 0, 100)[70:] == rows(3, 70, 30) != rows(4, 70, 30)


@pytest.mark.parametrize("batch_size", [1, 10, 400, 512])
def test_408_examples_are_met_exactly_once(batch_size):
    batches = ordered_batches(ArrayRows({"length": np.arange(1, 409)}), batch_size, np.arange(408))
    assert [n for batch in batches for n in batch["length"] if n] == list(range(1, 409))


def test_prefetching_keeps_the_order_and_passes_errors_on():
    def items():
        yield from range(20)
        raise OSError("the disk is gone")

    fetched = prefetch(items())
    assert list(itertools.islice(fetched, 20)) == list(range(20))
    with pytest.raises(OSError, match="the disk is gone"):
        next(fetched)

import itertools
import json

import hypothesis
import numpy as np
import pytest
from etils import epath
from hypothesis import strategies as st
from scipy import stats

from isoflop.data.batching import Table, Windows, ordered_batches, prefetch, training_batches
from isoflop.data.shuffle import shuffled
from isoflop.data.store import TokenStore, write_store
from isoflop.errors import UserError

DOCUMENTS = st.lists(st.lists(st.integers(0, 70_000), max_size=12), min_size=1, max_size=12)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    def store(documents, values_per_shard=7):
        folder = epath.Path(tmp_path_factory.mktemp("store"))
        write_store(folder, ({"tokens": d} for d in documents), {}, values_per_shard)
        return TokenStore(folder)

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
    table = Table({"length": np.arange(50)})

    def rows(seed, start, count):
        batches = itertools.islice(training_batches(table, 4, seed, start), count)
        return [batch["length"].tolist() for batch in batches]

    assert rows(3, 0, 100)[70:] == rows(3, 70, 30) != rows(4, 70, 30)


@pytest.mark.parametrize("batch_size", [1, 10, 400, 512])
def test_408_examples_are_met_exactly_once(batch_size):
    batches = ordered_batches(Table({"length": np.arange(1, 409)}), batch_size, 408)
    assert [n for batch in batches for n in batch["length"] if n] == list(range(1, 409))


def test_prefetching_keeps_the_order_and_passes_errors_on():
    def items():
        yield from range(20)
        raise OSError("the disk is gone")

    fetched = prefetch(items())
    assert list(itertools.islice(fetched, 20)) == list(range(20))
    with pytest.raises(OSError, match="the disk is gone"):
        next(fetched)

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from isoflop.objectives import Independent, Scattered, Spans, Suffix, WholeWords
from isoflop.objectives.patterns import Size
from tests import tiny

PATTERNS = [Scattered(), Independent(), Spans(), Suffix(), WholeWords(), WholeWords(3)]


def chosen(pattern, density, text, word_starts=None):
    def one(key, text, starts):
        return pattern.choose(key, text, starts, density)

    starts = text if word_starts is None else word_starts
    return np.asarray(tiny.quickly_compiled(jax.vmap(one))(tiny.keys(len(text)), text, starts))


def full(rows, width):
    return np.ones((rows, width), bool)


def runs(masks):
    return [len(list(run)) for mask in masks for on, run in itertools.groupby(mask) if on]


@pytest.mark.parametrize("density", [0.001, 0.999])
@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
def test_only_text_is_chosen_and_some_of_any(pattern, density):
    random = np.random.default_rng(0)
    text = random.random((300, 12)) < np.linspace(0, 1, 300)[:, None] ** 2
    assert {0, 1, 12} <= set(text.sum(axis=1))
    masks = chosen(pattern, density, text, random.random(text.shape) < 0.5)
    assert not (masks & ~text).any()
    assert (masks.any(axis=1) == text.any(axis=1)).all()
    if density > 0.5:
        assert masks.sum() > 0.45 * text.sum()


def test_independent_noise_is_binomial_with_geometric_runs():
    masks = chosen(Independent(), 0.25, full(2000, 100))
    assert masks.mean() == pytest.approx(0.25, abs=0.003)
    assert masks.sum(axis=1).var() == pytest.approx(100 * 0.25 * 0.75, rel=0.1)
    assert stats.chisquare(masks.sum(axis=0)).pvalue > 0.001
    shares = np.bincount(runs(masks))[1:4] / len(runs(masks))
    np.testing.assert_allclose(shares, 0.75 * 0.25 ** np.arange(3), atol=0.01)


@pytest.mark.parametrize("density", [0.15, 0.5])
@pytest.mark.parametrize("pattern", [Independent(), Scattered()], ids=repr)
def test_room_is_the_mean_and_one_deviation(pattern, density):
    masks = chosen(pattern, density, full(2000, 200))
    count, spans = masks.sum(axis=1), np.array([len(runs([mask])) for mask in masks])
    for size in (Size(1, 0, 1), Size(0, 1, 1), Size(1, 0, 0), Size(0, 1, 0), Size(1, 1, 0)):
        needed = size.of(200, count, spans)
        assert -0.3 < pattern.room(size, 200, density) - (needed.mean() + needed.std()) < 1.3


@pytest.mark.parametrize(("spread", "fewest", "most"), [(0.1, 16, 24), (0.5, 1, 39)])
def test_a_suffix_starts_evenly_within_its_spread(spread, fewest, most):
    masks = chosen(Suffix(spread), 0.5, full(3000, 40))
    assert (np.diff(masks.astype(int), axis=1) >= 0).all()
    counts = np.bincount(masks.sum(axis=1))
    assert (np.flatnonzero(counts) == np.arange(fewest, most + 1)).all()
    assert stats.chisquare(counts[fewest:]).pvalue > 0.001


@pytest.mark.parametrize("longest", [1, 3])
def test_words_are_chosen_whole_and_fill_the_share(longest):
    starts = np.random.default_rng(0).random((500, 120)) < 0.7
    masks = chosen(WholeWords(longest), 0.15, full(500, 120), starts)
    assert (masks[:, 1:] == masks[:, :-1])[~starts[:, 1:]].all()
    assert masks.sum(axis=1).max() == 18
    assert masks.sum(axis=1).mean() > 17.9


def test_ngrams_have_alberts_lengths():
    # Sparse enough that few runs touch, and long enough that few are chosen only to fit.
    lengths = runs(chosen(WholeWords(3), 0.02, full(100, 3000)))
    np.testing.assert_allclose(
        np.bincount(lengths)[1:4] / len(lengths), [6 / 11, 3 / 11, 2 / 11], atol=0.025
    )

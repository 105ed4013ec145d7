import functools
import importlib.util
import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from isoflop.errors import UserError
from isoflop.models import KeyStream
from isoflop.objectives import (
    MaskedLanguageModel,
    ReplacedTokenDetection,
    SpanCorruption,
    Spans,
    corruption,
    positions,
)
from tests import tiny
from tests.tiny import IDS

needs_t5 = pytest.mark.skipif(not importlib.util.find_spec("t5"), reason="t5 is not installed")


def shown(objective, batch):
    learner, keys = tiny.learner(objective, num_layers=1), tiny.keys(len(batch["length"]))

    def run(batch):
        return learner.outcome(learner.initialise(jax.random.key(0), batch), batch, keys).shown

    return jax.device_get(tiny.quickly_compiled(run)(batch))


def rows(stage):
    return [tokens[real].tolist() for tokens, real in zip(stage.tokens, stage.real, strict=True)]


def span_masks(length, count, density=0.15, mean=3.0, anywhere=False):
    def one(key):
        return positions.spans(key, np.ones(length, bool), density, mean, anywhere)

    return np.asarray(jax.jit(jax.vmap(one))(tiny.keys(count)))


def run_lengths(masks, of):
    return [
        len(list(run)) for mask in masks for value, run in itertools.groupby(mask) if value == of
    ]


@pytest.mark.parametrize(
    ("inputs", "raw", "targets", "spans"),
    [(128, 141, 29, 7), (512, 568, 114, 28), (2048, 2274, 456, 114)],
)
def test_t5s_published_lengths(inputs, raw, targets, spans):
    assert SpanCorruption().window(inputs) == raw
    assert SpanCorruption().lengths(raw) == (inputs, targets, spans)


def test_more_spans_than_sentinels_are_refused():
    with pytest.raises(UserError, match="needs 114 sentinels and the vocabulary has 100"):
        tiny.learner(SpanCorruption()).shapes(tiny.text_batch([2274], 2274))


@pytest.mark.parametrize(
    "objective",
    [
        SpanCorruption(),
        SpanCorruption(0.5, Spans(1, anywhere=True)),
        SpanCorruption(0.99, Spans(2)),
        SpanCorruption(0.001),
    ],
    ids=["t5", "half anywhere", "nearly all", "nearly none"],
)
def test_inputs_and_targets_rebuild_rows_of_every_length(objective):
    batch = tiny.text_batch(list(range(41)) * 4, 40)
    stages = shown(objective, batch)
    for text, inputs, targets in zip(
        *(rows(stages[n]) for n in ("text", "inputs", "targets")), strict=True
    ):
        if not text:
            assert inputs == targets == []
            continue
        assert inputs.pop() == targets.pop() == IDS.eos
        spans = {}
        for token in targets:
            if token >= IDS.ordinary[1]:
                span = spans[token] = []
            else:
                span.append(token)
        assert list(spans) == list(range(IDS.first_sentinel, IDS.first_sentinel - len(spans), -1))
        assert spans
        assert all(spans.values())
        assert [piece for token in inputs for piece in spans.get(token, [token])] == text


def test_t5s_rows_start_clean_and_end_in_a_span():
    masks = span_masks(141, 200)
    assert (masks.sum(axis=1) == 21).all()
    assert len(run_lengths(masks, True)) == 7 * 200
    assert masks[:, -1].all()
    assert not masks[:, 0].any()


def test_a_lone_span_can_fall_anywhere():
    assert span_masks(20, 500)[:, :17].sum() == 0
    masks = span_masks(20, 500, anywhere=True)
    assert masks.any(axis=0).all()
    assert run_lengths(masks, True) == [3] * 500


@needs_t5
def test_spans_are_distributed_as_in_the_t5_package():
    import tensorflow as tf
    from t5.data import preprocessors

    draw = tf.function(functools.partial(preprocessors.random_spans_noise_mask, 141, 0.15))
    theirs = [draw(tf.constant([[n, 1], [n, 2]])).numpy() for n in range(600)]
    ours = span_masks(141, 600)
    for noisy in (True, False):
        assert stats.ks_2samp(run_lengths(ours, noisy), run_lengths(theirs, noisy)).pvalue > 0.01
    for length, density, mean in itertools.product(
        (32, 100, 512), (0.1, 0.15, 0.25), (2.0, 3.0, 10.0)
    ):
        raw, targets = preprocessors.random_spans_helper(length, density, mean, 1, 1)
        if round(raw * density) / mean > 0.5:  # Below that, their helper forgets its one span.
            objective = SpanCorruption(density, Spans(mean))
            assert (objective.window(length), objective.lengths(raw)[1]) == (raw, targets)


def test_framing_by_hand():
    batch = {"tokens": np.array([[10, 11, 12, 13]] * 3), "length": np.array([4, 1, 0])}
    cls, sep = IDS.cls, IDS.sep
    assert rows(corruption.frame(batch, IDS)) == [[cls, 10, 11, 12, 13, sep], [cls, 10, sep], []]
    paired = corruption.frame(batch, IDS, two_segments=True)
    assert rows(paired) == [[cls, 10, 11, sep, 12, 13, sep], [cls, 10, sep, sep], []]
    assert paired.segments[0].tolist() == [0, 0, 0, 0, 1, 1, 1]


def masked(objective, batch):
    def corrupt(batch):
        return objective.corrupt(batch, IDS, KeyStream(tiny.keys(len(batch["length"]))))

    return jax.device_get(jax.jit(corrupt)(batch))


def test_each_row_has_its_own_count_of_distinct_text_positions():
    original, inputs, chosen, slots = masked(
        MaskedLanguageModel(), tiny.text_batch([510, 100, 20, 2, 1, 0], 510)
    )
    assert chosen.sum(axis=1).tolist() == slots.filled.sum(axis=1).tolist() == [76, 15, 3, 1, 1, 0]
    assert not (chosen & ~original.text).any()
    assert (inputs == original.tokens)[~chosen].all()
    for row in range(6):
        assert (
            slots.positions[row][slots.filled[row]].tolist() == np.flatnonzero(chosen[row]).tolist()
        )


@pytest.mark.parametrize(
    ("objective", "shares"),
    [(MaskedLanguageModel(), [0.8, 0.1, 0.1]), (ReplacedTokenDetection(), [0.85, 0, 0.15])],
    ids=["bert", "electra"],
)
def test_masked_random_and_kept_shares(objective, shares):
    original, inputs, chosen, _ = masked(objective, tiny.text_batch([100] * 2000, 100))
    before, after = original.tokens[chosen], inputs[chosen]
    hidden, kept = after == IDS.mask, after == before
    np.testing.assert_allclose(
        [hidden.mean(), (~hidden & ~kept).mean(), kept.mean()], shares, atol=0.01
    )
    assert set(after[~hidden]) <= set(range(*IDS.ordinary))
    assert stats.chisquare(chosen.sum(axis=0)[1:-1]).pvalue > 0.001


def test_samples_follow_the_softmax():
    chances = np.array([0.5, 0, 0.05, 0.3, 0.15, 0])
    logits = np.broadcast_to(np.log(chances + 1e-45) + 7, (500, 40, 6))
    counts = np.bincount(corruption.sample(KeyStream(tiny.keys(500)), logits).ravel(), minlength=6)
    assert counts[chances == 0].sum() == 0
    assert stats.chisquare(counts[chances > 0], 20_000 * chances[chances > 0]).pvalue > 0.001


def test_a_lucky_sample_counts_as_original():
    stages = shown(ReplacedTokenDetection(), tiny.text_batch([20] * 300, 20))
    text, inputs = stages["text"], stages["inputs"]
    assert (inputs.marked == (inputs.tokens != text.tokens)).all()
    assert not (inputs.marked & ~text.marked).any()
    assert 0 < (text.marked & ~inputs.marked).sum() < 0.1 * text.marked.sum()

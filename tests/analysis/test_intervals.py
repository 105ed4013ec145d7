import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from isoflop.analysis import verdicts
from isoflop.analysis.statistics import resamples
from isoflop.analysis.statistics.points import MEAN, gain, summarise
from isoflop.analysis.summary import Analysis
from isoflop.metrics.labels import accuracy, word_accuracy
from tests.made_up.studies import rows


def answered(arm, *seeds, **more):
    """Each seed is whether it got each example right."""
    scores = pd.DataFrame(resamples.scored(accuracy, [True] * len(r), list(r)) for r in seeds)
    return rows(
        arm, scores["value"], scores["example_error"], resamples=scores["resamples"], **more
    )


def caveats(*tables):
    return " ".join(Analysis(pd.concat(tables)).caveats)


def test_seeds_alone_give_students_and_welchs_intervals():
    first, second = [60.0, 62.5, 61.0], [50.0, 58.0, 53.0, 51.0]
    a, b = summarise(pd.concat([rows("a", first), rows("b", second)]))
    assert a.score.mean + a.score.margin == pytest.approx(
        stats.ttest_1samp(first, 0).confidence_interval().high
    )
    lead, welch = a.score - b.score, stats.ttest_ind(first, second, equal_var=False)
    assert lead.mean - lead.margin == pytest.approx(welch.confidence_interval().low)


@pytest.mark.parametrize(
    "shared",
    [{"arm": "a", "budget": 2e9}, {"arm": "b", "pretrain_run": ["x", "y", "z"]}],
    ids=["a trunk", "a pretraining"],
)
def test_points_that_share_their_seeds_luck_are_compared_seed_by_seed(shared):
    first, second = [60.0, 70.0, 80.0], [61.0, 71.5, 81.2]
    one = rows("a", first, pretrain_run=["x", "y", "z"])
    a, b = summarise(pd.concat([one, rows(values=second, **shared)]))
    lead = b.score - a.score
    paired = stats.ttest_rel(second, first).confidence_interval()
    assert lead.mean - lead.margin == pytest.approx(paired.low)


def test_a_difference_on_the_same_examples_is_mcnemars():
    right = np.arange(400) < 280
    changed = right ^ ((np.arange(400) >= 276) & (np.arange(400) < 296))  # Loses 4, wins 16.
    table = pd.concat([answered("a", right), answered("b", changed)])
    a, b = summarise(table)
    by_hand = 100 * math.sqrt(20 - 12**2 / 400) / 400
    assert (b.score - a.score).margin == pytest.approx(1.96 * by_hand, rel=0.07)
    assert "b leads a by 3.0 ± 2.2, but on one seed" in Analysis(table).findings[0]
    assert "no predictions" not in caveats(table)

    unpaired = table.drop(columns="resamples")
    assert "not distinguishable (3.0 ± 6." in Analysis(unpaired).findings[0]
    assert "not paired by example" in caveats(unpaired)


def test_seeds_that_agree_by_luck_do_not_hide_the_examples_error():
    chance = np.random.default_rng(0)
    seeds = [chance.permutation(np.arange(400) < 200) for _ in range(3)]
    (point,) = summarise(answered("a", *seeds))
    assert point.score.margin == pytest.approx(196 * stats.sem(np.mean(seeds, axis=0)), rel=0.07)


def test_without_an_error_column_accuracy_is_binomial():
    for values in ([80.0], [80.0, 80.0]):
        (point,) = summarise(rows("a", values).drop(columns="example_error"))
        assert point.score.margin == pytest.approx(1.96 * 2, rel=1e-3)
    both = pd.concat([rows("a", [80.0, 80.0]), rows("b", [70.0, 70.0])])
    a, b = summarise(both.drop(columns="example_error"))
    # At the least, a tenth of the examples are answered differently.
    assert (a.score - b.score).margin == pytest.approx(1.96 * 1.5, rel=1e-2)


def test_what_an_interval_leaves_out_is_said():
    assert "only one seed" in caveats(rows("a", [80.0]))
    assert "one fine-tuning seed" in caveats(rows("a", [80.0, 81.0]))
    tunings = rows("a", [80.0, 81.0], pretrain_seed=0, finetune_seed=[0, 1])
    assert "leaves out how pretraining varies" in caveats(tunings)
    assert "leaves out most of" in caveats(rows("a", [80.0, 81.0], math.nan))

    bare = [rows(arm, [value], math.nan, metric="bleu") for arm, value in (("a", 9), ("b", 30))]
    assert "leave out the finite validation set" in caveats(*bare)
    summary = Analysis(pd.concat(bare)).summary()
    assert summary["points"][0]["score"] == {"estimate": 9, "low": None, "high": None}
    assert not summary["differences"][0]["distinguishable"]


def test_fine_tunings_of_one_checkpoint_count_as_one_seed():
    (twice,) = summarise(pd.concat([rows("a", [60, 66]), rows("a", [62, 64], finetune_seed=1)]))
    (once,) = summarise(rows("a", [61.0, 65.0]))
    assert (twice.score.mean, twice.score.margin) == (once.score.mean, once.score.margin)


def test_a_fine_tuning_seed_that_moves_every_model_widens_scores_but_not_differences():
    lifts = [0.0, 3.0, 7.0]
    a, b = summarise(pd.concat(
        rows(arm, [level + lift] * 2, finetune_seed=seed)
        for arm, level in (("a", 60), ("b", 61)) for seed, lift in enumerate(lifts)
    ))  # fmt: skip
    expected = stats.ttest_1samp(lifts, 0).confidence_interval()
    assert 2 * a.score.margin == pytest.approx(expected.high - expected.low)
    assert (b.score - a.score).margin == pytest.approx(0, abs=1e-6)


def test_the_mean_of_tasks_is_of_primary_metrics_and_counts_a_seed_once():
    first, second = np.array([60.0, 62.0, 67.0]), np.array([20.0, 23.0, 25.0])
    table = [rows("a", first), rows("a", first - 50, metric="f1"), rows("a", second, task="u")]
    *_, mean = summarise(pd.concat([*table, rows("unfinished", first)]))
    expected = stats.ttest_1samp((first + second) / 2, 0).confidence_interval()
    assert (mean.arm, mean.task) == ("a", MEAN)
    assert mean.score.mean + mean.score.margin == pytest.approx(expected.high)


@pytest.mark.parametrize(("seed_spread", "example_error"), [(0.2, 1), (1, 1), (2, 0.5)])
def test_intervals_without_predictions_cover_a_known_truth(seed_spread, example_error):
    chance = np.random.default_rng(0)
    values = (
        70 + chance.normal(0, example_error, (400, 1)) + chance.normal(0, seed_spread, (400, 3))
    )
    trial, seed = np.divmod(np.arange(1200), 3)
    table = rows(trial.astype(str), values.ravel(), example_error, pretrain_seed=seed)
    covered = [abs(p.score.mean - 70) < p.score.margin for p in summarise(table)]
    assert 0.90 <= np.mean(covered) <= 0.99


def test_words_that_fail_together_count_as_one_example():
    targets = [["a"] * 10] * 400
    scored = resamples.scored(word_accuracy, targets, [["a"] * 10] * 320 + [["b"] * 10] * 80)
    assert scored["value"] == 80
    assert scored["example_error"] == pytest.approx(100 * (0.8 * 0.2 / 400) ** 0.5, rel=0.1)
    stored = np.linalg.norm(resamples.errors(scored["resamples"]))
    assert stored == pytest.approx(scored["example_error"], rel=1e-3)


def test_noise_is_called_noise_and_a_diverged_seed_is_not_dropped():
    table = [
        rows("a", [70.0, 71.0, 72.0], 1),
        rows("b", [70.5, 71.5, 72.5], 1),
        rows("c", [50.0, 51.0, 52.0], 1),
        rows("d", [90.0, np.nan, 90.0], 1),
        rows("no_pretraining", [50.0, 50.0, 51.0], 1, budget=0),
    ]
    analysis = Analysis(pd.concat(table))
    findings, points = "\n".join(analysis.findings), analysis.points
    assert "b and a are not distinguishable" in findings
    assert "a beats c by 20.0" in findings
    assert "a and d cannot be compared" in findings
    assert verdicts.score_text(points[3]) == "diverged (1 of 3)"
    gains = [verdicts.gain_text(gain(point, points)) for point in points]
    assert ["noise" in text for text in gains[:3]] == [False, False, True]
    assert gains[3:] == ["", ""]

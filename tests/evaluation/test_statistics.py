import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score

from isoflop.evaluation import verdicts
from isoflop.evaluation.statistics import summarise
from isoflop.metrics.labels import accuracy, word_accuracy


def rows(arm, values, error=0.0, budget=1e9, **more):
    return pd.DataFrame(
        {"arm": arm, "budget": budget, "pretrain_flops": budget,
         "pretrain_seed": range(len(values)), "finetune_seed": 0,
         "task": "t", "metric": "accuracy", "value": values, "examples": 400,
         "example_error": error} | more
    )  # fmt: skip


def test_accuracy_equals_scikit_learns():
    targets, predictions, weights = np.random.default_rng(0).integers(3, size=(3, 200))
    expected = 100 * accuracy_score(targets, predictions, sample_weight=weights)
    assert accuracy(targets, predictions, weights) == pytest.approx(expected)


def test_seeds_alone_give_students_and_welchs_intervals():
    first, second = [60.0, 62.5, 61.0], [50.0, 58.0, 53.0, 51.0]
    a, b = summarise(pd.concat([rows("a", first), rows("b", second)]))
    assert a.score.mean + a.score.margin == pytest.approx(
        stats.ttest_1samp(first, 0).confidence_interval().high
    )
    lead, welch = a.score - b.score, stats.ttest_ind(first, second, equal_var=False)
    assert lead.mean - lead.margin == pytest.approx(welch.confidence_interval().low)


def test_without_an_error_column_accuracy_is_binomial():
    (point,) = summarise(rows("a", [80.0]).drop(columns="example_error"))
    assert point.score.margin == pytest.approx(1.96 * 2, rel=1e-3)
    assert any("only one seed" in caveat for caveat in verdicts.caveats([point]))


def test_fine_tunings_of_one_checkpoint_count_as_one_seed():
    twice = pd.concat([rows("a", [60.0, 64.0]), rows("a", [62.0, 66.0], finetune_seed=1)])
    assert summarise(twice)[0].score == summarise(rows("a", [61.0, 65.0]))[0].score


@pytest.mark.parametrize(("seed_spread", "example_error"), [(0.2, 1), (1, 1), (2, 0.5)])
def test_intervals_cover_a_known_truth(seed_spread, example_error):
    chance = np.random.default_rng(0)
    trials = [
        rows(
            str(n),
            70 + chance.normal(0, example_error) + chance.normal(0, seed_spread, 3),
            example_error,
        )
        for n in range(400)
    ]
    covered = [abs(p.score.mean - 70) < p.score.margin for p in summarise(pd.concat(trials))]
    assert 0.90 <= np.mean(covered) <= 0.99


def test_words_that_fail_together_count_as_one_example():
    targets = [["a"] * 10] * 400
    predictions = [["a"] * 10] * 320 + [["b"] * 10] * 80
    assert word_accuracy(targets, predictions) == 80
    assert word_accuracy.standard_error(targets, predictions) == pytest.approx(
        100 * (0.8 * 0.2 / 400) ** 0.5, rel=0.1
    )


def test_noise_is_called_noise_and_a_diverged_seed_is_not_dropped():
    table = [
        rows("a", [70.0, 71.0, 72.0], 1),
        rows("b", [70.5, 71.5, 72.5], 1),
        rows("c", [50.0, 51.0, 52.0], 1),
        rows("d", [90.0, np.nan, 90.0], 1),
        rows("no_pretraining", [50.0, 50.0, 51.0], 1, budget=0),
    ]
    points = summarise(pd.concat(table))
    findings = "\n".join(verdicts.findings(points))
    assert "b and a are not distinguishable" in findings
    assert "a beats c by 20.0" in findings
    assert "a and d cannot be compared" in findings
    assert verdicts.score_text(points[3]) == "diverged (1 of 3)"
    gains = [verdicts.gain_text(verdicts.gain(point, points)) for point in points]
    assert ["noise" in gain for gain in gains[:3]] == [False, False, True]
    assert gains[3:] == ["", ""]

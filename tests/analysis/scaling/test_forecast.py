import json

import numpy as np
import pandas as pd
import pytest
from scipy import special

from isoflop.analysis.scaling.forecasting import forecast
from isoflop.errors import UserError
from tests.made_up.ladders import Design, Truth
from tests.made_up.studies import BUDGETS, World, curve

FIVE = (*BUDGETS, 4 * BUDGETS[-1])


def logistic(arm, start, rise, budgets=FIVE, **more):
    """Scores between a trivial 50 and 100, whose logit rises by `rise` for each budget."""
    scores = 50 + 50 * special.expit(start + rise * np.arange(len(budgets)))
    return curve(arm, scores, budgets, spread=0.01, trivial_score=50.0, **more)


def test_a_ladder_gives_the_true_scores_sizes_and_winner():
    truths, design = {"slow": Truth(), "fast": Truth(speed=6, overhead=0.5)}, Design()
    found = forecast(design.study(truths, np.random.default_rng(0)), at=4 * design.largest)
    for name, truth in truths.items():
        arm, (size, loss) = found.arms[name], truth.best(found.flops)
        assert arm.score.estimate == pytest.approx(truth.accuracy(loss), abs=1.5)
        assert arm.parameters.estimate == pytest.approx(size, rel=0.15)
        flops = truth.cost(arm.parameters.estimate) * arm.tokens.estimate
        assert flops == pytest.approx(found.flops, rel=0.03)
    assert (found.winner, found.ranking_held) == ("fast", True)
    assert sum(arm.chance_best for arm in found.arms.values()) == pytest.approx(1)
    json.dumps(found.as_json(), allow_nan=False)


def test_curves_cross_where_their_formulas_do_and_stay_below_the_ceiling():
    results = pd.concat([logistic("early", -1, 0.2), logistic("late", -2.5, 0.5)])
    found = forecast(results, at=1e19)
    (crossing,) = found.crossings  # -1 + 0.2 n = -2.5 + 0.5 n at n = 5.
    assert (crossing.overtakes, found.winner) == ("late", "late")
    assert crossing.low < FIVE[0] * 4**5 < crossing.high < 2 * crossing.low
    assert 99 < forecast(results, at=1e23).arms["late"].score.estimate <= 100
    assert "along one size" in str(found)


def test_the_interval_holds_the_back_tests_error_and_widens_with_distance():
    results = curve("a", [55, 57, 59.5, 62.6, 65.5], FIVE, trivial_score=50.0)
    arms = [forecast(results, at=FIVE[-1] * times).arms["a"] for times in (1, 4, 40)]
    widths = [arm.score.high - arm.score.low for arm in arms]
    assert widths == sorted(widths)
    assert widths[1] / 2 > abs(arms[1].back_test.error) > 0.1


def test_a_failed_back_test_gives_no_forecast_and_no_winner():
    stalled = logistic("stalled", -1, 0.5)
    stalled.loc[stalled["budget"] == FIVE[-1], "value"] -= 8
    found = forecast(pd.concat([stalled, logistic("a", -2, 0.3), logistic("b", -3, 0.3)]))
    assert (found.arms["stalled"].score, found.winner) == (None, None)
    assert "1.02e15 and 4.1e15" in found.arms["stalled"].refusal
    assert forecast(stalled).verdict.startswith("No forecast can be made")


def test_a_ranking_that_the_back_test_overturns_is_not_forecast():
    ahead, behind = logistic("ahead", -1, 0.5), logistic("behind", -1.15, 0.5)
    behind.loc[behind["budget"] == FIVE[-1], "value"] += 1.7
    found = forecast(pd.concat([ahead, behind]))
    assert (found.ranking_held, found.winner, found.arms["behind"].chance_best) == (
        False,
        None,
        None,
    )
    assert "No forecast of the ranking" in str(found)
    assert "in the wrong order" in found.verdict


def test_the_verdict_alone_says_what_weakens_it():
    smooth = logistic("smooth", -1, 0.5)
    assert forecast(smooth).verdict.endswith("This rests on one size for an arm.")
    assert "too far to have been tested" in forecast(smooth, at=1e3 * FIVE[-1]).verdict

    jumps = forecast(curve("jumps", [53, 55, 78, 80], spread=0.01, trivial_score=50.0))
    assert "a curve that misses some measurements" in jumps.verdict

    lost = logistic("lost", -1, 0.5).reset_index(drop=True)
    lost.loc[lost["budget"].idxmax(), "value"] = np.nan
    assert "leaving out runs that diverged" in forecast(lost).verdict


def test_equal_arms_on_shared_examples_get_no_winner():
    for study in World().studies(4, {"same": 1}):
        assert forecast(study).winner is None


def losses(arm, floor, quantity):
    values = floor + 2 * (np.array(FIVE) / FIVE[0]) ** -0.15
    more = {"task": "held_out_loss", "metric": "loss", "quantity": quantity}
    return curve(arm, values, FIVE, spread=0.001, **more)


def test_losses_are_compared_only_if_they_are_one_quantity():
    unlike = forecast(pd.concat([losses("mlm", 2, "x"), losses("rtd", 0.5, "y")]), at=1e15)
    assert unlike.arms["mlm"].score.estimate == pytest.approx(2 + 2 * 1000**-0.15, abs=0.01)
    assert (unlike.winner, unlike.arms["rtd"].chance_best, unlike.crossings) == (None, None, [])
    assert (
        forecast(pd.concat([losses("worse", 2, "x"), losses("better", 1.8, "x")])).winner
        == "better"
    )


def test_too_little_is_refused_with_the_budgets_to_add():
    three = logistic("a", -1, 0.5, BUDGETS[:3])
    with pytest.raises(UserError, match=r"has 3\. Add the budget 6\.4e13"):
        forecast(three)
    guessing = forecast(curve("a", [50, 49.9, 50.1, 50], trivial_score=50.0))
    assert "clearly above the trivial 50.0" in guessing.arms["a"].refusal


def test_a_best_size_at_the_edge_is_not_forecast():
    study = Design(sizes=3, offset=0.15, drift=1).study({"a": Truth()}, np.random.default_rng(0))
    found = forecast(study)
    assert found.arms["a"].parameters is None
    assert "the largest size is the best. Add" in str(found)


def test_caveats_and_diverged_seeds_are_told():
    results = logistic("a", -1, 0.5, caveats="overlap: It saw the text.").reset_index(drop=True)
    results.loc[0, "value"] = np.nan
    told = str(forecast(results))
    assert "It saw the text." in told
    assert "a seed diverged: at 1e12" in told


def test_its_words_have_the_labels_of_the_report_and_its_json_the_names():
    results = pd.concat([logistic("mlm", -1, 0.2), logistic("rtd", -2.5, 0.5)])
    found = forecast(results, at=1e19, labels={"rtd": "ELECTRA"})
    assert "ELECTRA is forecast to be best" in found.verdict
    assert "ELECTRA passes MLM at" in str(found)
    assert [row[0] for row in found.table().rows] == ["MLM", "ELECTRA"]
    assert (found.winner, list(found.as_json()["arms"])) == ("rtd", ["mlm", "rtd"])
    with pytest.raises(UserError, match="mlm and rtd both have the label 'MLM'"):
        forecast(results, labels={"rtd": "MLM"})


def test_the_loss_that_ranks_a_ladders_sizes_can_be_forecast():
    truth, design = Truth(), Design()
    results = design.study({"a": truth, "b": truth}, np.random.default_rng(0))
    found = forecast(results, at=4 * design.largest, task="held_out_loss")
    assert found.arms["a"].score.estimate == pytest.approx(truth.best(found.flops)[1], rel=0.01)
    assert not found.compared  # Nothing says that the two arms' losses are one quantity.

    lost = results.index == results.index[results["arm"] == "a"][-1]
    results.loc[lost, ["value", "held_out_loss"]] = np.nan
    results.loc[results["arm"] == "b", "held_out_loss"] = np.nan
    results["status"] = np.where(lost, "diverged", "ok")
    found = forecast(results, task="held_out_loss", labels={"cloze": "Gaps"})
    assert "leaving out runs that diverged" in found.arms["a"].rests_on
    assert "There is no such score for b." in found.notes

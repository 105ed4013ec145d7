import math

import pandas as pd
import pytest

from isoflop.analysis.summary import Analysis
from tests.made_up.studies import BUDGETS, curve, rows

BASELINE = rows("no_pretraining", [49.9, 50, 50.1], budget=0)
REFERENCE = curve("ref", [60, 64, 68, 72])  # Four points for each fourfold.
UNKNOWN = {"estimate": None, "low": None, "high": None}


def multiplier(arm, reference=REFERENCE):
    analysis = Analysis(pd.concat([arm, reference, BASELINE]), "ref")
    return analysis.summary()["multipliers"]["arm"], analysis.verdicts[0]


@pytest.mark.parametrize(("lead", "expected"), [(4, 4), (2, 2), (-6, 1 / 8), (11, 2**5.5)])
def test_it_is_interpolated_in_log_flops(lead, expected):
    found, verdict = multiplier(curve("arm", [60 + lead + 4 * n for n in range(4)]))
    assert found["estimate"] == pytest.approx(expected)
    # Welch's interval for the lead, at two points for each doubling.
    factor = 2 ** (2.776 * 0.1 * math.sqrt(2 / 3) / 2)
    assert [found["low"], found["high"]] == pytest.approx(
        [expected / factor, expected * factor], 1e-3
    )
    assert ("saves compute" if lead > 0 else "needs more compute") in verdict


def test_swapping_the_arms_inverts_it():
    both = pd.concat([REFERENCE, curve("arm", [61, 69, 71, 78]), BASELINE])
    there = Analysis(both, "ref").summary()["multipliers"]["arm"]
    back = Analysis(both, "arm").summary()["multipliers"]["ref"]
    assert [1 / there[name] for name in ("estimate", "high", "low")] == pytest.approx(
        [back[name] for name in ("estimate", "low", "high")]
    )


def test_it_is_in_the_flops_spent_and_not_the_budget():
    found, _ = multiplier(REFERENCE.assign(arm="arm", pretrain_flops=REFERENCE["budget"] / 1.5))
    assert found["estimate"] == pytest.approx(1.5)


def test_equal_arms_are_not_distinguishable():
    found, verdict = multiplier(REFERENCE.assign(arm="arm"))
    assert found["low"] < found["estimate"] == pytest.approx(1)
    assert "arm is not distinguishable from ref" in verdict


def test_a_dip_is_levelled_first():
    dipping = curve("ref", [60, 67, 63, 69])  # Fitted: 60, 65, 65, 69.
    found, _ = multiplier(curve("arm", [67], BUDGETS[:1]), dipping)
    assert found["estimate"] == pytest.approx(32)


def test_curves_that_do_not_meet_give_a_bound():
    above, verdict = multiplier(curve("arm", [80, 84, 88, 92]))
    assert above == UNKNOWN | {"low": pytest.approx(64)}
    assert "above 64. This is only a bound" in verdict
    below, _ = multiplier(curve("arm", [52, 53, 54, 55]))
    assert below == UNKNOWN | {"high": pytest.approx(1 / 64)}


def test_an_interval_stops_where_the_curves_do():
    found, _ = multiplier(curve("arm", [71.9, 76, 80, 84]))
    assert (found["estimate"], found["high"]) == (pytest.approx(64, rel=0.05), None)


def test_there_is_none_at_the_baseline():
    flat = [50.1, 49.9, 50.0, 50.15]
    found, verdict = multiplier(curve("arm", flat))
    assert found == UNKNOWN
    assert "arm is not clearly above no pretraining" in verdict
    found, _ = multiplier(curve("arm", [50, 50, 60, 70]), curve("ref", flat))
    assert (found["estimate"], found["high"]) == (None, None)
    assert 1 < found["low"] < 16


def test_there_is_none_across_conventions_or_without_a_score():
    published = curve("arm", [70], convention="published")
    assert multiplier(published)[0] == multiplier(curve("arm", [math.nan]))[0] == UNKNOWN


def test_the_headline_is_for_the_mean_of_the_tasks():
    ahead = [curve("arm", [68, 72, 76, 80]), REFERENCE.assign(arm="arm", task="u")]
    table = pd.concat([*ahead, REFERENCE, REFERENCE.assign(task="u")])
    summary = Analysis(table, "ref").summary()
    assert summary["multipliers"]["arm"]["estimate"] == pytest.approx(4)
    by_task = {task: its["arm"]["estimate"] for task, its in summary["multipliers_by_task"].items()}
    assert by_task == pytest.approx({"mean of tasks": 4, "t": 16, "u": 1})


def sizes(held_out=(math.nan,) * 3):
    scores = {"small": [64, 66], "medium": [62, 69], "large": [55, 68.95]}
    return pd.concat(
        curve("arm", its, spread=n / 10, model=name, parameters=10.0**n, held_out=held_out[n])
        for n, (name, its) in enumerate(scores.items())
    )


def test_an_arm_of_several_sizes_competes_by_its_frontier():
    analysis = Analysis(pd.concat([sizes(), curve("ref", [59, 64, 69])]), "ref")
    summary = analysis.summary()
    assert [(b["model"], b["at_edge"], b["rivals"]) for b in summary["best_sizes"]] == [
        ("small", True, []),
        ("medium", False, ["large"]),
    ]
    assert summary["multipliers"]["arm"]["estimate"] == pytest.approx(4)
    assert any("chosen on the reported ones" in caveat for caveat in analysis.caveats)


def test_the_best_size_is_chosen_on_held_out_scores():
    analysis = Analysis(sizes(held_out=[50.0, 60.0, 70.0]))
    assert [point.score.mean for point in analysis.frontier] == pytest.approx([55, 68.95])
    assert not any("chosen on the reported ones" in caveat for caveat in analysis.caveats)


def test_the_best_size_is_chosen_by_held_out_loss_whatever_the_sizes_score():
    table = sizes(held_out=[50.0, 60.0, 70.0])
    table["held_out_loss"] = table["model"].map({"small": 5.1, "medium": 5.4, "large": 5.9})
    analysis = Analysis(table)
    assert [(point.model, point.score.mean) for point in analysis.frontier] == [
        ("small", pytest.approx(64)),
        ("small", pytest.approx(66)),
    ]

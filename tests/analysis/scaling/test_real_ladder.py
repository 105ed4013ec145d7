"""The ladder of docs/scaling.md. Its forecast was committed before the runs that test it."""

import json

import pytest

import isoflop as package
from tests import tiny

FOLDER, AT = tiny.ROOT / "docs/ladder", 2.48e13


@pytest.fixture(scope="module")
def results():
    return package.load_results(FOLDER)


def test_the_committed_forecast_follows_from_the_smaller_budgets(results):
    committed = json.loads((FOLDER / "forecast.json").read_text())
    found = package.forecast(results[results["budget"] < AT], at=AT)
    assert (found.flops, found.winner) == (committed["flops"], committed["winner"])
    for name, arm in found.arms.items():
        assert arm.score._asdict() == pytest.approx(committed["arms"][name]["score"], abs=0.05)


def test_the_docs_give_its_forecasts_beside_what_was_measured(results):
    before, later = results[results["budget"] < AT], results[results["budget"] == AT]
    measured = later.groupby("arm", sort=False)[["value", "held_out_loss"]].mean()
    scores = package.forecast(before, at=AT).arms
    losses = package.forecast(before, at=AT, task="held_out_loss").arms
    arms = ["mlm", "causal_lm"]
    rows = [
        [scores[arm].score.text(1) for arm in arms],
        [f"{scores[arm].score.estimate - measured['value'][arm]:+.1f}" for arm in arms],
        [losses[arm].score.text(3) for arm in arms],
        [package.fit_scaling_law(before, arm=arm).optimal(AT).loss.text(3) for arm in arms],
        [f"{measured['held_out_loss'][arm]:.3f}" for arm in arms],
    ]
    page = (tiny.ROOT / "docs/scaling.md").read_text().replace("−", "-")
    assert [row for row in rows if f"| {' | '.join(row)} |" not in page] == []

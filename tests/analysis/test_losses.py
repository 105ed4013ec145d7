import pandas as pd
import pytest

import isoflop as package
from isoflop.analysis.summary import Analysis
from tests.made_up.studies import curve

TASK = "held_out_loss"


def losses(arm, means, quantity, metric="loss", **more):
    return curve(arm, means, spread=0.002, task=TASK, metric=metric, quantity=quantity, **more)


@pytest.fixture(scope="module")
def results():
    """`deep` does as `mlm` would on four times the FLOPs. `rtd`'s own loss is the lowest."""
    scores = [
        curve(arm, [60, 62, 64], task=task, trivial_score=50)
        for arm in ("rtd", "mlm", "deep", "causal", "bytes")
        for task in "tu"
    ]
    return pd.concat([
        *scores,
        losses("rtd", [0.3, 0.2, 0.1], "replaced"),
        losses("mlm", [5, 4, 3], "masked"),
        losses("deep", [4, 3, 2], "masked"),
        losses("causal", [0.9, 0.8, 0.7], "text", "bits_per_byte", examples=77),
        losses("causal", [3.5, 3.4, 3.3], "pieces"),
        losses("bytes", [0.8, 0.7, 0.6], "text", "bits_per_byte", examples=77),
        losses("bytes", [3.9, 3.8, 3.7], "letters"),
    ])  # fmt: skip


def test_only_arms_that_share_a_quantity_are_compared_and_lower_wins(results):
    found = Analysis(results, reference="mlm")
    pairs = [(c.ahead.arm, c.behind.arm, c.lead.mean) for c in found.comparisons if c.ahead.is_loss]
    assert pairs == [("deep", "mlm", pytest.approx(1)), ("bytes", "causal", pytest.approx(0.1))]
    savings = {task: its for task, its in found.summary()["multipliers_by_task"].items() if its}
    assert list(savings)[3:] == [f"{TASK} of mlm and deep"]
    ((arm, multiplier),) = savings[f"{TASK} of mlm and deep"].items()
    assert (arm, multiplier["estimate"]) == ("deep", pytest.approx(4, rel=1e-2))

    alone, masked, in_bytes = found.verdict[3:]
    assert alone.endswith("at 1.6e13 FLOPs, rtd scores 0.100 ± 0.005.")
    assert "deep is best, with 2.000 ± 0.005. It beats mlm by 1.000 ± 0.005." in masked
    assert "by bits_per_byte (lower is better), at 1.6e13 FLOPs, bytes is best" in in_bytes
    assert "The compute multiplier over causal is 4.0 (" in in_bytes


def test_losses_change_nothing_that_is_said_of_the_tasks(results):
    both, scores = (Analysis(its) for its in (results, results[results["task"] != TASK]))
    assert both.verdict[:3] == scores.verdict
    assert both.warnings == scores.warnings
    assert both.summary()["multipliers"] == scores.summary()["multipliers"]


def test_a_loss_that_no_other_arm_has_gets_no_signal_to_noise(results):
    found = package.signal_to_noise(results).drop_duplicates("task").tail(3)
    assert list(found["ratio"].isna()) == [True, False, False]
    assert list(found["remark"]) == ["no other arm has this loss", "", ""]


def test_each_quantity_has_a_panel_of_its_own(results):
    panels = package.plot(results, tasks=[TASK]).axes
    assert [(len(axes.lines), " ".join(axes.get_ylabel().split())) for axes in panels] == [
        (1, "Loss (lower is better)"),
        (2, "Loss (lower is better)"),
        (2, "Bits per byte (lower is better)"),
    ]


def test_a_loss_below_that_of_the_starting_model_is_a_gain(results):
    start = losses("no_pretraining", [6], "masked").assign(budget=0, pretrain_flops=0)
    found = Analysis(pd.concat([results, start]), reference="mlm")
    task = f"{TASK} of mlm and deep"
    assert "Pretraining changes deep's loss by -4.000 ± " in found.verdict[4]
    (table,) = (one for one in found.task_tables() if one.title.startswith(task))
    assert any(cell.startswith("+1.000 ± ") for cell in table.rows[0])
    assert found.multipliers[task]["deep"].estimate == pytest.approx(4, rel=1e-2)

    better = Analysis(pd.concat([results, start.assign(value=start["value"] - 5)]), reference="mlm")
    assert better.multipliers[task]["deep"].why == "deep is not clearly above no pretraining"


def test_losses_from_elsewhere_are_each_arms_own_unless_they_are_in_bits_per_byte():
    def compared(metric):
        both = [losses(arm, [mean], "", metric) for arm, mean in {"a": 2, "b": 1}.items()]
        return [one.ahead.arm for one in Analysis(pd.concat(both)).comparisons]

    assert (compared("loss"), compared("bits_per_byte")) == ([], ["b"])


def test_with_no_task_the_best_size_has_the_lowest_loss():
    sizes = {"small": 3.0, "medium": 2.5, "large": 2.8}
    results = pd.concat(
        losses("a", [loss], "own", model=name, parameters=10**n)
        for n, (name, loss) in enumerate(sizes.items())
    )
    (profile,) = Analysis(results).profiles
    assert (profile.best.model, profile.rivals) == ("medium", [])


@pytest.mark.parametrize(
    ("bound", "said"),
    [
        (0.8, "below causal's 1.000, by at least 0.200 ± 0.005."),
        (1.2, "cannot say whether diffusion is above causal's 1.000."),
    ],
)
def test_a_bound_can_beat_a_likelihood_and_never_lose_to_one(bound, said):
    exact = losses("causal", [1.0], "text", "bits_per_byte")
    found = Analysis(
        pd.concat([exact, losses("diffusion", [bound], "text", "bits_per_byte_bound")])
    )
    assert found.verdict[1].endswith(said)
    assert not found.comparisons

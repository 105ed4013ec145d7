"""The verdict, the normalised mean and the caveats in a report, against hand calculations."""

import html
import json

import numpy as np
import pandas as pd
import pytest
from etils import epath
from scipy import stats

import isoflop as package
from isoflop import caveats
from isoflop.analysis.results import write_results
from isoflop.analysis.statistics.points import MEAN, overall, summarise
from isoflop.analysis.summary import Analysis
from isoflop.caveats import Caveat
from isoflop.errors import UserError
from tests import tiny
from tests.made_up.studies import World, curve, rows


def scored(task, trivial, **arms):
    """Each arm's mean on a task, with three seeds that nearly agree."""
    return pd.concat(curve(a, [m], task=task, trivial_score=trivial) for a, m in arms.items())


# By raw scores b leads the mean by 2. With only 10 points to gain on "tags", a is far ahead.
TWO_TASKS = pd.concat([scored("tags", 90.0, a=98, b=92), scored("pairs", 0.0, a=30, b=40)])


def test_the_mean_is_normalised_between_the_trivial_baseline_and_the_ceiling():
    means = {p.arm: p.score.mean for p in overall(summarise(TWO_TASKS))}
    assert means == pytest.approx({"a": (80 + 30) / 2, "b": (20 + 40) / 2})
    human = TWO_TASKS.assign(ceiling=TWO_TASKS["task"].map({"tags": 100, "pairs": 50}).to_numpy())
    assert overall(summarise(human))[0].score.mean == pytest.approx((80 + 60) / 2)


def test_the_normalised_means_interval_is_students_on_each_seeds_mean():
    first, second = np.array([60.0, 62.0, 67.0]), np.array([20.0, 23.0, 25.0])
    table = [rows("a", first, trivial_score=50.0), rows("a", second, task="u", trivial_score=20.0)]
    *_, mean = summarise(pd.concat(table))
    by_seed = (100 * (first - 50) / 50 + 100 * (second - 20) / 80) / 2
    expected = stats.ttest_1samp(by_seed, 0).confidence_interval()
    assert mean.score.mean + mean.score.margin == pytest.approx(expected.high)


def test_the_verdict_goes_task_by_task_before_the_mean():
    summary = Analysis(TWO_TASKS).summary()
    tags, pairs, mean = summary["verdict"]
    assert tags.startswith("On tags, by accuracy, at 1e12 FLOPs, a is best, with 98.0 ± ")
    assert "It beats b by 6.0 ± " in tags
    assert "b is best, with 40.0" in pairs
    assert "a is best, with 55.0" in mean
    assert "The tasks disagree: a is ahead of b on tags, and behind on pairs." in mean
    assert summary["findings"][:3] == summary["verdict"]
    assert list(summary["multipliers_by_task"]) == ["tags", "pairs", MEAN]
    assert summary["normalised"]


def test_a_lead_within_its_interval_names_no_winner_and_a_fixed_point_does_not_compete():
    published = curve("bert", [99], budgets=[1e19], convention="published")
    table = pd.concat([scored("t", 50.0, a=70.1, b=70, c=60), published])
    (verdict,) = Analysis(table).verdict
    assert "no arm is clearly best. a scores highest" in verdict
    assert "not distinguishable from b. It beats c by 10.1" in verdict


def test_the_multiplier_is_of_the_normalised_mean():
    """The arm is two budgets ahead on one task, and level on another that rises as fast."""
    narrow = {"task": "narrow", "trivial_score": 90.0, "spread": 0.01}
    table = pd.concat([
        curve("ref", [91, 92, 93, 94], **narrow), curve("arm", [93, 94, 95, 96], **narrow),
        *(curve(arm, [10, 20, 30, 40], trivial_score=0.0) for arm in ("ref", "arm")),
    ])  # fmt: skip
    assert Analysis(table).summary()["multipliers"]["arm"]["estimate"] == pytest.approx(4)


def test_tasks_that_no_arm_learned_are_named_wherever_the_mean_is():
    table = pd.concat([TWO_TASKS, scored("hard", 62.0, a=62.1, b=55)])
    analysis, named = Analysis(table), "No arm beat the trivial baseline on hard."
    assert analysis.summary()["unbeaten_tasks"] == ["hard"]
    assert "no arm clearly beats the trivial baseline of 62.0" in analysis.verdict[2]
    assert "best" not in analysis.verdict[2]
    assert analysis.multipliers["hard"]["b"].why == "b is not clearly above the trivial baseline"
    assert named in analysis.verdict[-1]
    assert named in analysis.score_table().markdown()
    assert named in analysis.multiplier_table().latex()
    assert named in package.plot(table, tasks=[MEAN]).get_suptitle().replace("\n", " ")


def test_a_task_with_one_right_answer_is_left_out_of_the_mean_and_named():
    analysis = Analysis(pd.concat([TWO_TASKS, scored("same", 100.0, a=99, b=99)]))
    assert overall(analysis.points)[0].score.mean == pytest.approx(55)
    assert "the mean of 2 tasks" in analysis.verdict[-1]
    assert any("right for all of same" in warning for warning in analysis.warnings)


def test_a_benchmarks_own_average_stays_raw():
    metrics = {"cola": "matthews", "stsb": "spearman"}
    table = pd.concat(
        curve("a", [80], task=f"glue_{t}", metric=metrics.get(t, "accuracy"), trivial_score=60.0)
        for t in "cola stsb sst2 mrpc qqp mnli qnli rte".split()
    )
    means = {point.task: point.score.mean for point in summarise(table)}
    assert (means["glue_electra_average"], means[MEAN]) == pytest.approx((80, 50))


def test_an_axis_ends_near_the_ceiling_however_wide_an_interval():
    (axes,) = package.plot(rows("a", np.array([70.0, 95.0]))).axes
    assert 100 <= axes.get_ylim()[1] < 110


def test_a_collapsed_run_counts_and_is_shown():
    fell = rows("a", [80.0, 50.0, 80.0], status=["ok", "collapsed", "ok"], trivial_score=50.0)
    table = pd.concat([fell, rows("b", [75.0, 75.5, 76.0])])
    analysis = Analysis(table)
    assert analysis.points[0].score.mean == 70
    assert "(1 of 3 collapsed)" in analysis.score_table().rows[0][-1]
    assert "runs of a (1 of 3) collapsed" in analysis.verdict[0]
    assert [point["collapsed"] for point in analysis.summary()["points"]] == [1, 0]
    assert "Some runs collapsed" in [t.get_text() for t in package.plot(table).legends[0].texts]


def test_caveats_are_shown_beside_their_results_in_every_output(isoflop, tmp_path):
    leak = Caveat("overlap", "<b> | 5%: 7 of 400 examples are also in the training set.")
    repeats = Caveat("repeated_text", "Pretraining sees the same text 9.0 times.")
    table = pd.concat([curve("a", [60, 64]), curve("b", [61, 65])]).reset_index(drop=True)
    table["caveats"] = caveats.to_cell([leak])
    table.loc[table.eval("arm == 'b' and budget > 2e12"), "caveats"] += (
        f" | {caveats.to_cell([repeats])}"
    )
    write_results(epath.Path(tmp_path), table)
    out = isoflop("report", tmp_path).out
    notes = f"[a] Overlap. {leak.text}", f"[b] Repeated text. For b at 4e12: {repeats.text}"
    page = (tmp_path / "report.html").read_text()
    markdown = (tmp_path / "tables.md").read_text().replace("\\", "")
    assert "<b>" not in page
    for text in (out, html.unescape(page), markdown):
        assert [text.count(note) for note in notes] == [1, 1]
    assert [line.split()[2] for line in out.splitlines() if "repeated text " in line] == ["3"]
    assert "| t [a] |" in markdown
    assert markdown.count("[b] |") == 1
    assert r"5\%: 7 of 400 examples" in (tmp_path / "tables.tex").read_text()
    points = json.loads((tmp_path / "summary.json").read_text())["points"]
    assert [caveats.from_json(p["caveats"]) for p in points] == [(leak,)] * 3 + [(leak, repeats)]


def test_a_released_study_keeps_its_raw_mean_and_says_what_it_lacks():
    results = package.load_results(tiny.ROOT / "docs/small_scale")
    analysis = Analysis(results)
    raw = results.drop_duplicates(["finetune_run"]).query("arm == 'rtd' and budget == 1e14")
    (mean,) = (p for p in overall(analysis.points) if (p.arm, p.budget) == ("rtd", 1e14))
    assert mean.score.mean == pytest.approx(raw["value"].mean())
    assert [w[:36] for w in analysis.warnings[:1]] == ["These results are from isoflop 0.1.0"]
    assert any("is of raw scores" in warning for warning in analysis.warnings)
    assert analysis.verdict[0].startswith("On ud_pos")


@pytest.mark.parametrize("key", ["same", "varies"])
def test_a_released_study_and_a_new_one_never_share_a_curve(tmp_path, key):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    curve("a", [60], protocol_key=key).to_csv(old / "results.csv", index=False)
    later = curve("a", [70], budgets=[4e12], protocol_key=key, protocol_version="2")
    write_results(epath.Path(new), later)
    with pytest.raises(UserError, match="versions 1 and 2 of isoflop's protocol"):
        package.load_results(old, new)
    with pytest.raises(UserError, match="versions 1 and 2 of isoflop's protocol"):
        package.plot(pd.concat(map(package.load_results, (old, new))))
    apart = package.load_results(old, new, variables=["protocol"])
    assert [point.arm for point in summarise(apart)] == ["a in old", "a in new"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_normalised_means_intervals_cover_the_truth():
    """Two tasks of unlike headroom, whose seeds and examples are drawn apart."""
    worlds, floors = (World(examples=400), World(examples=300, noise=2)), (20.0, 50.0)
    scale = [100 / (100 - floor) / 2 for floor in floors]
    truth = sum((w.truth(6.4e13) - f) * s for w, f, s in zip(worlds, floors, scale, strict=True))
    covered, differ = [], []
    for tables in zip(*(world.studies(200, {"twin": 1}) for world in worlds), strict=True):
        named = (
            t.assign(task=str(f), trivial_score=f) for t, f in zip(tables, floors, strict=True)
        )
        arm, twin = overall(summarise(pd.concat(named).query("budget == 6.4e13")))
        covered.append(abs(arm.score.mean - truth) < arm.score.margin)
        differ.append((arm.score - twin.score).excludes_zero)
    assert 0.90 <= np.mean(covered) <= 0.99
    assert np.mean(differ) <= 0.08

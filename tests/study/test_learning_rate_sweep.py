"""What a study chooses for each arm: its learning rates, and its best size."""

import json
import shutil

import numpy as np
import pytest

import isoflop as package
from isoflop.errors import UserError
from isoflop.study.search.choice import Score, Trial, pick_rates
from tests import tiny
from tests.study.plans import planned

ONE_ARM = ["--gin.ARMS={'mlm': ['objectives/mlm.gin']}", "--gin.SEEDS=[0]", "--gin.BUDGETS=[1e8]"]
GRIDS = [
    "--gin.LEARNING_RATES=[0.03, 0.01, 1e9]", "--gin.FINETUNE_LEARNING_RATES=[1e-6, 0.1]",
    "--gin.SEARCH_BUDGET=2e8", "--gin.SEARCH_SEEDS=[1000]", "--gin.SEARCH_EXTENSIONS=0",
]  # fmt: skip


@pytest.fixture
def study(corpus, data_dir, tmp_path):
    return tiny.study_flags(corpus, data_dir, tmp_path / "out")


def peak(run):
    return run.training.schedule.peak


def test_every_arm_is_tried_alike_and_never_on_the_reported_split(study):
    plan = planned(*study, *GRIDS)
    grids = {
        sweep.title: [
            (peak(p.run), p.spec.budget, peak(r.built.run))
            for p in sweep.points
            for r in p.readouts
        ]
        for sweep in plan.sweeps
    }
    whole = [(rate, 2e8, own) for rate in (0.01, 0.03, 1e9) for own in (1e-6, 0.1)]
    assert list(grids.values()) == 3 * [whole] + 2 * [[(1, 0, 1e-6), (1, 0, 0.1)]]
    for trial in (point for sweep in plan.sweeps for point in sweep.points):
        assert trial.run.training.seed not in plan.design.seeds
        for readout in (readout.built for readout in trial.readouts):
            assert (readout.evaluator.store.about["split"], readout.evaluator.examples) == (
                "train",
                40,
            )
            learned, asked = (
                set(readout.run.rows.example_ids),
                set(readout.evaluator.rows.example_ids),
            )
            assert (len(learned), len(learned | asked)) == (360, 400)


def test_nothing_is_chosen_on_the_reported_examples_under_another_name(study, data_dir, tmp_path):
    treebank = shutil.copytree(data_dir / "ud", tmp_path / "data/ud")
    flags = [
        *study, *ONE_ARM, f"--gin.DATA_DIR={treebank.parent}", "--gin.TASKS=ud_pos",
        "--gin.FineTuning.candidates=2", "--gin.FineTuning.choose_on=test",
    ]  # fmt: skip
    (readout,) = planned(*flags).points()[0].readouts
    assert readout.built.evaluator.examples == 51
    (treebank / "xx-ud-train.conllu").unlink()  # Now the test file stands in for validation.
    with pytest.raises(UserError, match="the test split of ud_pos holds those"):
        planned(*flags)


def test_each_task_gets_its_best_rate_and_pretraining_the_best_for_those(study):
    plan = planned(*study, *ONE_ARM, *GRIDS, "--gin.TASKS=[glue_sst2, ud_pos]")
    scores = {  # At the read-out's lower and higher rate.
        0.01: {"glue_sst2": (70, 70), "ud_pos": (70, 70)},
        0.03: {"glue_sst2": (85, 20), "ud_pos": (np.nan, 76)},
        1e9: {"glue_sst2": (99, 99), "ud_pos": (np.nan, np.nan)},
    }
    result = pick_rates(
        (Trial(rate, task, f"{task} by probe", own), Score(score))
        for rate, by_task in scores.items()
        for task, pair in by_task.items()
        for own, score in zip((1e-6, 0.1), pair, strict=True)
    )
    assert result.pretraining.scores == [70, 80.5, None]
    assert not result.pretraining.is_at_edge

    assert not plan.points()
    announced = [job.key for job in plan.grid_jobs()]
    plan.folder.write_sweep_result(plan.folder.sweep(plan.sweeps[0]), result)
    (point,) = plan.points()
    assert [peak(point.run), *(peak(r.built.run) for r in point.readouts)] == [0.03, 1e-6, 0.1]
    assert [job.key for job in plan.grid_jobs()] == announced
    # The same runs as if the rates had been written down.
    by_hand = planned(*study, *ONE_ARM, "--gin.LEARNING_RATE=0.03", "--gin.TASKS=ud_pos").points()[
        0
    ]
    assert (point.key, point.readouts[1].built.key) == (by_hand.key, by_hand.readouts[0].built.key)


@pytest.mark.slow
def test_a_study_runs_at_the_rates_it_found_and_warns_of_an_edge(isoflop, study, tmp_path):
    flags = [
        *study,
        *ONE_ARM,
        *GRIDS,
        "--gin.SCHEDULE=@Trapezoid()",
        "--gin.Trapezoid.warmup_steps=2",
    ]
    out, folder = isoflop(*flags).out, tmp_path / "out"
    assert "To run: 6 of 6 pretraining jobs and 10 of 10 read-outs" in out
    assert "1e+09: diverged" in out
    assert "(encoder 1×32) is at the edge of FINETUNE_LEARNING_RATES" in out
    (found,) = (json.loads(file.read_text()) for file in folder.glob("search/mlm*/rates.json"))
    results = package.load_results(folder)
    assert list(results["pretrain_seed"]) == [0, 0]
    assert results["caveats"].str.contains("rate for glue_sst2 by probe is at the edge").all()
    for run, choice in (
        (results["pretrain_run"][0], found["pretraining"]),
        (results["finetune_run"][0], found["readouts"]["glue_sst2 by probe"]),
    ):
        config = json.loads((folder / run / "run.json").read_text())["config"]
        assert config["training"]["schedule"]["peak"] == choice["rate"] != 1e9
    assert json.loads((folder / "ledger.json").read_text())["totals"]["search"]["flops"] > 4e8
    assert "To run: 0 of 6 pretraining jobs and 0 of 10" in isoflop(*flags, "--dry_run").out
    more = isoflop(*flags, "--gin.SEEDS=[0, 1]", "--dry_run").out
    assert "To run: 2 of 8 pretraining jobs and 2 of 12" in more


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (GRIDS[:1], "needs both SEARCH_BUDGET"),
        (GRIDS[2:], "needs both SEARCH_BUDGET"),
        ([*GRIDS, "--gin.LEARNING_RATES=0.1"], "two or more"),
        ([*GRIDS, "--gin.SEARCH_SEEDS=[1]"], "unlike SEEDS"),
        ([*GRIDS, "--gin.SEARCH_EXTENSIONS=-1"], "0 or more"),
        (["--gin.SIZES=['NOISE_DENSITY = 0.2', 'NOISE_DENSITY = 0.3']"], "the same model"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(isoflop, study, changes, message):
    assert message in isoflop(*study, *changes, "--dry_run", status=2).err


@pytest.mark.slow
def test_the_best_size_is_chosen_by_held_out_loss(isoflop, study, corpus, tmp_path):
    sizes = [f"TransformerConfig.hidden_size = {width}" for width in (32, 16)]
    out = isoflop(*study, *ONE_ARM, f"--gin.SIZES={sizes}").out
    results = package.load_results(tmp_path / "out")
    assert len(results) == 4
    assert (results["held_out"] * 40 / 100).round(6).map(float.is_integer).all()
    arms = results.query("arm == 'mlm'").sort_values("parameters")
    assert list(arms["model"]) == ["encoder 1×16", "encoder 1×32"]
    best = arms.loc[arms["held_out_loss"].idxmin()]
    assert f"the best size is {best['model']} by held-out loss" in " ".join(out.split())
    (scored,) = package.evaluate(tmp_path / "out" / best["pretrain_run"], corpus=corpus).values()
    assert best["held_out_loss"] == pytest.approx(scored["loss"], rel=1e-4)
    assert (tmp_path / "out/profiles.pdf").exists()

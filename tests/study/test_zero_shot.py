"""Studies with tasks that are scored on the pretrained checkpoint itself."""

import dataclasses
import json

import pandas as pd
import pytest

import isoflop
from isoflop import objectives
from isoflop.config.gin_flags import GinFlags
from isoflop.config.study import resolve_study
from isoflop.errors import UserError
from isoflop.study import worker
from isoflop.study.jobs.job import MeasureJob, ReadoutJob, from_json, to_json
from isoflop.study.plan import plan_study
from tests import made_up, tiny
from tests.made_up import zero_shot

MLM = objectives.MaskedLanguageModel()


@dataclasses.dataclass(frozen=True)
class Mute(objectives.MaskedLanguageModel):
    scorers = ()


@pytest.fixture
def study(corpus, benchmarks):
    def make(tasks, arms=None, **more):
        keywords = tiny.keywords(corpus) | {"budgets": [1e8], "seeds": [0], "finetune_steps": 4}
        return isoflop.Study(
            arms or {"mlm": MLM}, tasks=tasks, data_dir=benchmarks, **keywords | more
        )

    return make


def test_a_new_studys_plan_has_all_its_jobs_to_run(study):
    plan = study(["cloze"], max_examples=24).plan()
    assert (plan.pretraining_jobs, plan.readouts) == ((1, 1), (2, 2))


@pytest.mark.slow
def test_zero_shot_tasks_beside_a_fine_tuned_one(study, benchmarks, tmp_path):
    arms, most = {"mute": Mute(), "mlm": MLM}, {"zorro": 24, "cloze": 24}
    made = study(["zorro", "glue_sst2", "cloze"], arms, readout="probe", max_examples=most)
    results = made.run(tmp_path).set_index(["arm", "task"])
    assert list(results.loc["mute"].index) == ["glue_sst2"]
    assert list(results.loc["mlm", "examples"] == 24) == [True, False, True]
    assert list(results.loc["mlm"].index) == ["zorro", "glue_sst2", "cloze"]
    for arm in ("mlm", "no_pretraining"):
        assert list(results.loc[arm, "scorer"]) == ["pll_word_l2r", "", "pll_word_l2r"]
        assert list(results.loc[arm, "trivial_score"][::2]) == [50, 25]

    # The same checkpoint by itself, which finds its corpus for the cloze.
    checkpoint = tmp_path / results.loc[("mlm", "zorro"), "pretrain_run"]
    alone = isoflop.evaluate(checkpoint, ["zorro", "cloze"], data_dir=benchmarks, max_examples=24)
    for task, figures in alone.items():
        assert figures["accuracy"] == results.loc[("mlm", task), "value"]
    ledger = json.loads((tmp_path / "ledger.json").read_text())["entries"]
    spent = {entry["job"]: (entry["stage"], entry["flops"]) for entry in ledger}
    job = results.loc[("mlm", "zorro"), "finetune_run"]
    assert spent[job] == ("scoring", alone["zorro"]["flops"])

    by_paradigm = pd.read_csv(tmp_path / "paradigms.csv").query("arm == 'mlm'")
    assert dict(zip(by_paradigm["paradigm"], by_paradigm["value"], strict=True)) == {
        name: alone["zorro"][f"accuracy/{name}"] for name in zero_shot.PARADIGMS
    }
    page = (tmp_path / "report.html").read_text()
    assert "mute has no score on zorro or cloze" in page
    assert "<td>order-reversed</td>" in page
    assert "<td>pll_word_l2r</td>" in page
    assert made.plan(tmp_path).readouts == (0, 7)


@pytest.mark.slow
def test_alone_they_choose_pretraining_rates_on_other_items(study, tmp_path):
    search = {"search_budget": 1e8, "search_seeds": [7], "search_extensions": 0}
    made = study(["zorro"], learning_rates=[1e-7, 0.05], **search)
    results = made.run(tmp_path)
    assert list(results["arm"]) == ["mlm", "no_pretraining"]
    assert not (tmp_path / "finetune").exists()
    trials = [job for job in plan_study(made._design, tmp_path).sweep_jobs if hasattr(job, "spec")]
    scored = {(job.spec.task, job.spec.split) for job in trials if isinstance(job, MeasureJob)}
    assert scored == {("cloze", "search")}
    (file,) = tmp_path.glob("search/*/rates.json")
    assert json.loads(file.read_text())["pretraining"]["rates"] == [1e-7, 0.05]
    assert json.loads((tmp_path / "ledger.json").read_text())["totals"].keys() == {
        "pretraining", "search", "scoring", "total",
    }  # fmt: skip

    (job,) = results.query("arm == 'mlm'")["finetune_run"]
    before = (tmp_path / job / "scores.json").read_bytes()
    tiny.remove(tmp_path / job)
    (left,) = plan_study(made._design, tmp_path).graph().unfinished()
    worker.run_job(made._design, tmp_path, left.key)
    assert (tmp_path / job / "scores.json").read_bytes() == before


def test_alone_they_need_no_fine_tuning_and_no_search(study, tmp_path):
    made = study(["zorro"], finetune_learning_rates=[1e-3, 1e-2], search_budget=1e8)
    plan = plan_study(made._design, tmp_path, dry_run=True)
    jobs = list(plan.graph())
    assert not plan.sweep_jobs
    assert not any(isinstance(job, ReadoutJob) for job in jobs)
    assert from_json(json.loads(json.dumps(to_json(jobs, plan.design))), plan.design) == jobs
    summary = plan.summary()
    assert summary.table.title.endswith("; zero-shot on zorro")
    assert summary.flops.keys() == {"pretrain", "score"}


def test_an_arm_that_cannot_score_text_is_refused_before_anything_trains(study, tmp_path):
    with pytest.raises(UserError, match=r"The arm mute cannot do zorro.*score_tokens"):
        study(["zorro"], {"mute": Mute()}).run(tmp_path)
    assert not (tmp_path / "pretrain").exists()


@pytest.mark.slow
def test_an_arm_may_have_its_own_scorer_and_shares_its_pretraining(study, benchmarks, tmp_path):
    arms = {"plain": isoflop.Arm(MLM, scorer="pll_original"), "words": MLM}
    results = study(["zorro"], arms).run(tmp_path).set_index("arm")
    assert list(results["scorer"]) == ["pll_original", "pll_word_l2r", "pll_original"]
    (run,) = set(results.loc[list(arms), "pretrain_run"])
    alone = isoflop.evaluate(tmp_path / run, "zorro", data_dir=benchmarks, scorer="pll_original")
    assert alone["zorro"]["accuracy"] == results.loc["plain", "value"]


def test_an_arms_gin_may_name_its_scorer():
    arms = {"a": ["objectives/mlm.gin", "SCORER = 'pll_original'"], "b": ["objectives/rtd.gin"]}
    lines = f"ARMS = {arms}", "MODEL_DIR = 'unused'"
    design = resolve_study(GinFlags(("studies/quickstart.gin",), bindings=lines)).design
    assert [arm.scorer for arm in design.arms] == ["pll_original", None]


@pytest.mark.parametrize(
    ("task", "more", "message"),
    [
        ("glue_sst2", {"scorer": "pll_original"}, "SCORER has no effect"),
        ("zorro", {"scorer": "left_to_right"}, "mlm cannot do zorro. This model has no scorer"),
        ("zorro", {"max_examples": {"zoro": 5}}, "names 'zoro'.*zorro"),
        ("zorro", {}, "paradigms.csv was not written by isoflop"),
        ("glue_sst2", {"readout": "probe", "probe_layer": "best"}, "score_vs_layer.pdf was not"),
    ],
)
def test_what_cannot_end_well_is_refused_at_once(study, tmp_path, task, more, message):
    for name in "paradigms.csv", "score_vs_layer.pdf":
        (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=message):
        study([task], **more).run(tmp_path)
    assert not (tmp_path / "pretrain").exists()


def test_a_limit_may_name_a_group(study):
    design = study(["glue"], max_examples={"glue": 9, "glue_rte": 5})._design
    assert list(map(design.most_examples, ["glue_sst2", "glue_rte", "zorro"])) == [9, 5, None]


@pytest.mark.slow
def test_an_arm_that_trains_on_what_another_holds_out_is_marked(study, corpus, tmp_path):
    documents = made_up.documents(1500)
    (mine := tmp_path / "mine").mkdir()
    (mine / "train.txt").write_text("\n\n".join(documents[200:]))
    (mine / "validation.txt").write_text("\n\n".join(documents[:200]))
    arms = {"whole": MLM, "part": isoflop.Arm(MLM, corpus=mine)}

    def marked(made):
        plan = plan_study(made._design, tmp_path / "out", dry_run=True)
        return {
            one.spec.task
            for point in plan.outline
            for one in point.readouts
            if one.arm == "whole"
            and "overlap" in [caveat.kind for caveat in plan.builder.measure_caveats(one.spec)]
        }

    tasks = {"held_out_loss", "cloze"}
    assert marked(study([*tasks], arms, variables=["corpus", "vocabulary"])) == tasks
    assert not marked(study([*tasks], {"whole": MLM}))

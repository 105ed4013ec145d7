"""`isoflop.Study`, and that it is the study that gin gives."""

import dataclasses
import importlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import isoflop as package
from isoflop import Arm, Study, UserError, models, objectives
from isoflop.config.gin_flags import GinFlags
from isoflop.config.study import resolve_study
from isoflop.study import methods
from isoflop.study.plan import plan_study
from tests import tiny
from tests.study.plans import planned

MODEL = dataclasses.replace(
    models.preset("tiny"), num_layers=1, hidden_size=32, num_heads=2, mlp_size=32
)
MLM = objectives.MaskedLanguageModel()
ONE_ARM = ["--gin.ARMS={'mlm': ['objectives/mlm.gin']}", "--gin.BUDGETS=[1e8]", "--gin.SEEDS=[0]"]


@pytest.fixture(scope="module")
def settings(corpus, data_dir):
    """Those of the tiny study with ONE_ARM."""
    return {
        "arms": {"mlm": MLM}, "model": MODEL, "budgets": [1e8], "seeds": [0], "corpus": corpus,
        "vocabulary_size": 440, "feature_lengths": {"inputs": 24}, "batch_size": 8,
        "learning_rate": 0.05, "tasks": ["glue_sst2"], "data_dir": data_dir, "readout": "probe",
        "finetune_feature_lengths": {"inputs": 64}, "finetune_batch_size": 16, "finetune_steps": 10,
        "finetune_learning_rate": 0.1,
    }  # fmt: skip


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    folder, updates = tmp_path_factory.mktemp("from_python"), []
    return folder, Study(**settings).run(folder, progress=updates.append), updates


@pytest.mark.slow
def test_gin_and_python_give_the_same_numbers_and_finish_each_others_studies(
    isoflop, settings, finished, corpus, data_dir, tmp_path
):
    folder, results, _ = finished
    pd.testing.assert_frame_equal(results, package.load_results(folder))
    assert list(results["arm"]) == ["mlm", "no_pretraining"]
    assert (folder / "report.html").exists()
    out = isoflop(*tiny.study_flags(corpus, data_dir, folder), *ONE_ARM, "--dry_run").out
    assert "To run: 0 of 2 pretraining jobs and 0 of 2 read-outs" in out

    isoflop(*tiny.study_flags(corpus, data_dir, tmp_path), *ONE_ARM)
    assert (tmp_path / "results.csv").read_bytes() == (folder / "results.csv").read_bytes()
    plan = Study(**settings).plan(tmp_path)
    assert (plan.pretraining_jobs, plan.readouts) == ((0, 2), (0, 2))


def keys_of(plan):
    return [(job.key, job.title, job.needs) for job in plan.graph()], plan.variable_keys


def test_the_defaults_are_gins(isoflop, corpus, data_dir, tmp_path):
    study = Study(
        arms={"mlm": MLM, "t5": objectives.SpanCorruption()}, model=MODEL, budgets=[1e10],
        corpus=corpus, tasks=["glue_sst2"], data_dir=data_dir, vocabulary_size=440,
        feature_lengths={"inputs": 24}, batch_size=8,
    )  # fmt: skip
    listed = isoflop(
        "launch", "local", "--dry_run", "--cpu", tiny.MODEL_GIN, "--gin.BUDGETS=[1e10]",
        "--gin.ARMS={'mlm': ['objectives/mlm.gin'], 't5': ['objectives/span_corruption.gin']}",
        f"--gin.CORPUS={corpus}", "--gin.TASKS=[glue_sst2]", f"--gin.DATA_DIR={data_dir}",
        f"--gin.MODEL_DIR={tmp_path}",
    ).out.split("it needs:\n")[1]  # fmt: skip
    ours = [job.key for job in plan_study(study._design, tmp_path).graph()]
    assert [line.split()[0] for line in listed.splitlines()] == ours
    assert len(ours) == 24


@pytest.mark.slow
def test_own_settings_sizes_fixed_points_and_a_sweep_have_gins_keys(
    settings, finished, corpus, data_dir, tmp_path
):
    given = {"given": (str(finished[0] / finished[1]["pretrain_run"][0]), 1e19)}
    own = Arm(MLM, batch_size=4, budgets=[2e8], finetune_epochs=1, finetune_batch_size=4)
    study = Study(
        **settings | {"arms": {"mlm": MLM, "own": own}}
        | {"learning_rate": None, "finetune_learning_rate": None},
        sizes=[MODEL, dataclasses.replace(MODEL, num_layers=2)], variables=["protocol"],
        fixed_points=given, learning_rates=[0.01, 0.1], finetune_learning_rates=[0.02, 0.2],
        search_budget=1e8, schedule=package.Trapezoid(1, warmup_steps=2),
        finetune_options={"candidates": 2},
    )  # fmt: skip
    lines = "BATCH_SIZE = 4", "BUDGETS = [2e8]", "FINETUNE_EPOCHS = 1", "FINETUNE_BATCH_SIZE = 4"
    arms = {"mlm": ["objectives/mlm.gin"], "own": ["objectives/mlm.gin", *lines]}
    from_gin = planned(
        *tiny.study_flags(corpus, data_dir, tmp_path), *ONE_ARM, f"--gin.ARMS={arms}",
        f"--gin.SIZES={[f'TransformerConfig.num_layers = {n}' for n in (1, 2)]}",
        "--gin.VARIABLES=[protocol]", f"--gin.FIXED_POINTS={given}", "--gin.SEARCH_BUDGET=1e8",
        "--gin.LEARNING_RATES=[0.01, 0.1]", "--gin.FINETUNE_LEARNING_RATES=[0.02, 0.2]",
        "--gin.SCHEDULE=@Trapezoid()", "--gin.Trapezoid.warmup_steps=2",
        "--gin.FineTuning.candidates=2",
    )  # fmt: skip
    assert keys_of(plan_study(study._design, tmp_path)) == keys_of(from_gin)
    assert len(from_gin.sweeps) == 7


def test_progress_goes_to_the_callback(finished):
    updates = finished[2]
    assert "mlm at 1e8, seed 0" in {update.title for update in updates}
    whole = [update.share for update in updates if update.title == "the study"]
    assert (whole[0], whole[-1], whole) == (0, 1, sorted(whole))


def test_a_plan_is_shown_and_nothing_is_written(settings, tmp_path, capsys):
    study = Study(**settings | {"seeds": [0, 1]})
    assert "To run: 4 of 4 pretraining jobs and 4 of 4 read-outs." in str(study.plan())
    plan = study.plan(tmp_path / "out")
    assert plan.table.rows[0][:3] == ("mlm", "encoder 1×32", "1e8")
    assert plan.flops["pretrain"] == pytest.approx(2e8, rel=0.05)
    assert not list(tmp_path.iterdir())
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_an_interrupted_study_resumes_in_the_same_process(settings, finished, tmp_path):
    def interrupt(update):
        if update.title.startswith("mlm"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Study(**settings).run(tmp_path, progress=interrupt)
    assert list(Study(**settings).run(tmp_path)["value"]) == list(finished[1]["value"])


# @misc{poe2032more,
#   title = {More}}
@dataclasses.dataclass(frozen=True)
class Cited(objectives.MaskedLanguageModel):
    """An objective with a paper.

    @misc{doe2031masks, author = {Jane Doe}, title = {On {Masks}}, year = {2031}}
    """


def test_the_methods_paragraph_says_what_ran_and_cites_it(finished):
    text = " ".join((finished[0] / "methods.tex").read_text().split())
    for said in (
        r"masked language modelling (MLM)~\citep{devlin2019bert}", "$10^{8}$ FLOPs",
        "of 440 tokens",
        "rate of 0.05", "8 sequences of 24 tokens",
        r"SST-2~\citep{wang2019glue,socher2013recursive}",
        "frozen model for 10 steps of 16 examples of at most 64 tokens, at a learning rate of 0.1",
        "1 pretraining seed",
    ):  # fmt: skip
        assert said in text
    assert "{devlin2019bert," in (finished[0] / "methods.bib").read_text()


@pytest.mark.slow
def test_a_users_objective_and_task_bring_their_own_references(settings, tmp_path):
    (task := tmp_path / "moods").mkdir()
    for split, first in ("train", 0), ("validation", 40):
        lines = (
            f"day {n} was {'good' if n % 2 else 'bad'},{n % 2}" for n in range(first, first + 40)
        )
        (task / f"{split}.csv").write_text("\n".join(["text,label", *lines]))
    (task / "CITATION.bib").write_text(entry := "@misc{roe2030moods, title = {Moods}}")
    study = Study(**settings | {"arms": {"mine": Cited()}, "tasks": [str(task)], "data_dir": None})
    found = methods.record(plan_study(study._design, tmp_path / "out", dry_run=True))
    mine = found["arms"]["mine"]
    assert (mine["objective"], mine["cites"]) == ("Cited", ["poe2032more", "doe2031masks"])
    assert found["bibtex"]["poe2032more"] == "@misc{poe2032more,\n  title = {More}}"
    assert found["bibtex"][mine["tasks"][str(task)]["cites"][0]] == entry
    assert found["bibtex"]["doe2031masks"].endswith("{On {Masks}}, year = {2031}}")


def test_a_report_is_one_call(finished, tmp_path):
    written = package.report(finished[0], output=tmp_path, x="tokens")
    assert [file.name for file in written.files] == ["score_vs_tokens.png", "report.html"]
    assert all(file.exists() for file in written.files)
    assert "toy scale: at most 1e8" in str(written)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"budget": [1e8]}, "Did you mean budgets?"),
        ({"seeds": [1, 1]}, "Study.seeds must be one or more, all different"),
        ({"steps": 5}, "Use budgets"),
        ({"arms": [MLM]}, "Give each arm a name"),
        ({"arms": {}}, "one or more"),
        ({"arms": {"a": objectives.MaskedLanguageModel}}, "In the arm a: An objective is an inst"),
        ({"arms": {"a": Arm(MLM, seeds=[3])}}, "all arms share seeds"),
        ({"arms": {"a": Arm(MLM, budgets=[0])}}, "budgets must be above 0"),
        ({"arms": {"a": MLM, "b": Arm(MLM, batch_size=4)}}, r"8 \(a\); 4 \(b\)"),
        ({"finetune_options": {"candidate": 2}}, "Did you mean candidates?"),
        ({"seeds": 3}, r"pass range\(3\)"),
        ({"sizes": MODEL}, "Give sizes as a list"),
        ({"finetune_options": None}, "as a dict"),
        ({"schedule": package.Trapezoid}, "schedule must be a Schedule"),
        ({"z_loss": 1e-4}, "Give it to the objective"),
        ({"learning_rates": [0.1, 0.2]}, "needs both"),
    ],
)
def test_a_mistake_raises(settings, change, message):
    with pytest.raises(UserError, match=message):
        Study(**settings | change)


def test_an_error_in_gins_words_names_the_keyword(settings):
    with pytest.raises(UserError, match="In Python, DATA_DIR is data_dir="):
        Study(**settings | {"data_dir": None}).plan()


def test_ranges_and_numpy_values_are_settings(settings):
    usual = {"seeds": [0, 1], "budgets": [1e8, 1e9], "batch_size": 8}
    other = {"seeds": range(2), "budgets": np.logspace(8, 9, 2), "batch_size": np.int64(8)}
    assert Study(**settings | other)._design.key() == Study(**settings | usual)._design.key()


def test_an_arm_overrides_what_it_says_and_keeps_the_rest(settings):
    own = Arm(MLM, schedule=package.Constant(0.001), finetune_options={"swap_pairs": True})
    more = {"candidates": 4, "optimizer": package.Lamb()}
    (arm,) = Study(
        **settings | {"arms": {"own": own}, "readout": "finetune"},
        finetune_options=more,
        finetune_layer_decay=0.5,
    )._design.arms
    assert arm.pretraining.training.schedule.peak == 0.001
    assert (arm.readout.candidates, arm.readout.swap_pairs) == (4, True)
    assert arm.readout.training.optimizer == package.Lamb(layer_decay=0.5)


def test_a_size_keeps_the_studys_vocabulary_as_in_gin():
    ours = Study(
        {"mlm": MLM}, model=models.preset("tiny"), sizes=[models.preset("bert_small")],
        budgets=[1e8], tasks=["cola"], corpus="text",
    )  # fmt: skip
    lines = (
        "ARMS = {'mlm': ['objectives/mlm.gin']}", "SIZES = ['models/bert_small.gin']",
        "BUDGETS = [1e8]", "TASKS = ['cola']", "CORPUS = 'text'", "MODEL_DIR = 'out'",
    )  # fmt: skip
    gins = resolve_study(GinFlags(("models/tiny.gin",), (), lines)).design
    for design in (ours._design, gins):
        assert design.arms[0].pretraining.catalog.vocabulary_size == 1024
    assert ours._design.arms[0].readout.catalog == gins.arms[0].readout.catalog


NOTEBOOK = """
import dataclasses, json, sys
import isoflop
from isoflop import models, objectives

settings, folder = json.loads(sys.argv[1]), sys.argv[2]
model = dataclasses.replace(
    models.preset("tiny"), num_layers=1, hidden_size=32, num_heads=2, mlp_size=32
)
CELL = '''
@dataclasses.dataclass(frozen=True)
class Mine(objectives.MaskedLanguageModel):
    def loss(self, *arguments):
        outcome = super().loss(*arguments)
        return dataclasses.replace(outcome, coefficients=dict.fromkeys(outcome.losses, SCALE * %s))
'''
def study():
    arms = {"mlm": objectives.MaskedLanguageModel(), "mine": Mine()}
    return isoflop.Study(arms=arms, model=model, **settings)

def loss_of_mine(study):
    run = study.run(folder).query("arm == 'mine'")["pretrain_run"].item()
    return json.loads(open(f"{folder}/{run}/metrics.jsonl").readlines()[-1])["loss"]

SCALE = 1
exec(CELL % 1)
first = study()
print(first.plan(folder).pretraining_jobs[0])
before = loss_of_mine(first)
SCALE = 100  # Another cell, which the class reads.
print(loss_of_mine(first) > 50 * before)
for cell in (CELL % "(1)", CELL % 2):
    exec(cell)
    print(study().plan(folder).pretraining_jobs[0])
print("gin" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_edited_cell_reruns_its_arm_alone_and_gin_is_never_imported(
    settings, finished, tmp_path
):
    plain = {name: value for name, value in settings.items() if name not in ("arms", "model")}
    folder = shutil.copytree(finished[0], tmp_path / "out")
    command = [sys.executable, "-c", NOTEBOOK, json.dumps(plain, default=str), folder]
    out = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert out.splitlines() == ["1", "True", "0", "1", "False"]


def test_a_module_that_is_edited_must_be_reloaded(settings, tmp_path, own_modules):
    source = "from isoflop import objectives\nclass Mine(objectives.MaskedLanguageModel): x = %d"
    (tmp_path / "edited.py").write_text(source % 1)
    study = Study(**settings | {"arms": {"mine": __import__("edited").Mine()}})
    (tmp_path / "edited.py").write_text(source % 2)
    with pytest.raises(UserError, match="edited was edited after it was imported"):
        study.run(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    edited = importlib.reload(sys.modules["edited"])
    with pytest.raises(UserError, match="make its objects again"):
        study.plan()
    (tmp_path / "edited.py").write_text(source % 33)  # Before isoflop has seen the reloaded one.
    with pytest.raises(UserError, match="edited was edited"):
        Study(**settings | {"arms": {"mine": edited.Mine()}})
    assert Study(**settings | {"arms": {"mine": importlib.reload(edited).Mine()}}).plan().flops

"""Caveats, from the files and runs that cause them to the scores that carry them."""

import dataclasses
import json
import math
import shutil

import pytest

import isoflop as package
from isoflop import objectives
from isoflop.caveats import from_cell
from isoflop.data.tokenizers import whole_words
from isoflop.data.vocabulary import Vocabulary
from isoflop.evaluation import scoring
from isoflop.metrics import Metric
from isoflop.tasks import data_caveats
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.kinds.classification import ClassificationKind
from isoflop.tasks.sources import open_store
from isoflop.workflows import options
from tests import made_up, tiny

MLM = objectives.MaskedLanguageModel()
NOUNS = made_up.WORDS["NOUN"]
BROKEN, LONG = "a cell, too many,yes", f"{' '.join(NOUNS * 30)},yes"


def lines(start, count):
    """Rows with distinct texts, of which a quarter are labelled "no"."""
    size = len(NOUNS)
    return [
        f"the {NOUNS[n % size]} {NOUNS[n // size % size]},{'yes' if n % 4 else 'no'}"
        for n in range(start, start + count)
    ]


def task(folder, **splits):
    folder.mkdir()
    for split, rows in {"train": lines(0, 24), **splits}.items():
        (folder / f"{split}.csv").write_text("\n".join(["text,label", *rows, ""]))
    return str(folder)


def texts(figures):
    return {caveat.kind: caveat.text for caveat in from_cell(figures["caveats"])}


@pytest.mark.parametrize(
    ("good", "broken", "refused"),
    [(40, 5, False), (40, 6, True), (2, 3, True), (990, 10, False), (989, 11, True)],
)
def test_a_scored_split_may_lose_only_a_few_rows(vocabulary, tmp_path, good, broken, refused):
    folder = task(tmp_path / "t", validation=lines(0, good) + [BROKEN] * broken)
    store = open_store(Catalog().task(folder), "validation", vocabulary)
    counts = f"{broken} of {good + broken:,} rows"
    if refused:
        with pytest.raises(package.UserError, match=rf"(?s){counts}.*validation.csv:{good + 2}"):
            data_caveats.require_few_skipped(store)
    else:
        data_caveats.require_few_skipped(store)
    del store.about["read_totals"]  # As in a store of version 0.1.0.
    (caveat,) = data_caveats.of_reading(store)
    assert (caveat.kind, counts in caveat.text) == ("skipped_rows", True)


def test_unlabelled_rows_are_counted_and_never_refused(vocabulary, tmp_path):
    folder = task(tmp_path / "t", validation=lines(24, 4) + ["the film,NA"] * 20)
    store = open_store(Catalog().task(folder), "validation", vocabulary)
    data_caveats.require_few_skipped(store)
    (caveat,) = data_caveats.of_reading(store)
    assert (caveat.kind, "20 of 24 rows" in caveat.text) == ("unlabelled_rows", True)


def test_a_missed_budget_is_measured_in_whole_steps(corpus, tmp_path):
    def caveats(steps):
        budget = steps * float(package.count_flops(MLM, steps=1, **tiny.keywords(corpus)))
        job = options.pretraining_job(MLM, tmp_path, flops=budget, **tiny.keywords(corpus))
        return [(one.kind, one.text[-7:]) for one in job.plan(*job.open_corpus()).caveats]

    assert caveats(1.6) == [("missed_budget", "+25.0%.")]
    assert caveats(20.2) == []


@pytest.fixture(scope="module")
def tuned(corpus, tmp_path_factory):
    """Fine-tuned from step 3 of 6 of a run that goes over 48 tokens again and again."""
    root = tmp_path_factory.mktemp("caveats")
    settings = tiny.keywords(corpus) | {"steps": 6, "checkpoint_period": 3, "corpus_tokens": 48}
    package.pretrain(MLM, output=root / "mlm", **settings)
    scored = [*lines(21, 10), LONG.replace(",", " again,"), BROKEN]
    folder = task(root / "t", train=[*lines(0, 24), LONG, LONG], test=scored)
    model = package.finetune(
        root / "mlm/checkpoints/3", folder, output=root / "tuned", steps=2, candidates=2,
        choose_on="validation", feature_lengths={"inputs": 24},
    )  # fmt: skip
    return model, folder


@pytest.mark.slow
def test_a_score_carries_the_caveats_of_its_data_and_of_every_run_before_it(
    tuned, isoflop, tmp_path
):
    model, folder = tuned
    flags = f"--gin.CHECKPOINT_PATH={model.path}", f"--gin.MIXTURE_OR_TASK_NAME={folder}"
    out = isoflop("eval", *flags, f"--gin.EVAL_OUTPUT_DIR={tmp_path}").out
    figures = json.loads((tmp_path / "metrics.json").read_text())["t"]
    expected = {
        "repeated_text": "same text",
        "unfinished_checkpoint": "at step 3 of 6",
        "cut_training_rows": "2 of 26 examples",
        "skipped_rows": "1 of 12 rows",
        "stand_in_split": "the test split stands in",
        "cut_rows": "1 of 11 examples",
        "overlap": "3 of 11 examples",
        "chosen_on_split": "chosen on this split",
    }
    found = texts(figures)
    assert found.keys() - {"collapsed"} == expected.keys()
    assert all(expected[kind] in found[kind] and found[kind] in out for kind in expected)
    assert figures["partial"]
    # Under its own name, the test split is still the one that chose the checkpoint.
    both = shutil.copytree(folder, tmp_path / "t")
    shutil.copy(both / "test.csv", both / "validation.csv")
    again = texts(package.evaluate(model, both, split="test")["t"])
    assert ("chosen_on_split" in again, "stand_in_split" in again) == (True, False)


@pytest.mark.slow
def test_rows_that_were_learned_under_another_tasks_name_are_counted(tuned, tmp_path):
    other = task(tmp_path / "other", train=lines(60, 24), validation=lines(19, 10))
    columns = package.Columns(prefix="other")
    assert (
        "5 of 10" in texts(package.evaluate(tuned[0], other, columns=columns)["other"])["overlap"]
    )


@pytest.mark.parametrize(("word", "share"), [("河", ["25.0%"]), ("cook", [])])
def test_text_that_the_vocabulary_cannot_spell_is_counted(tmp_path, word, share):
    words = Vocabulary(whole_words.model_for([f"the {' '.join(NOUNS)} yes no"]))
    folder = task(
        tmp_path / "t", validation=[f"the film the {word},yes", f"{word} the the film,no"]
    )
    store = open_store(Catalog().task(folder), "validation", words)
    found = data_caveats.of_unknown_tokens(store, words.ids.unk, ["inputs"])
    assert [caveat.text.split()[2] for caveat in found] == share


@pytest.fixture
def nan_f1(monkeypatch):
    known = ClassificationKind.metrics
    broken = {"f1": Metric(lambda targets, guesses: [math.nan] * len(targets), resamples=2)}
    monkeypatch.setattr(ClassificationKind, "metrics", lambda *given: known(*given) | broken)


def with_nan_loss(monkeypatch):
    answer = scoring.answer
    monkeypatch.setattr(
        scoring, "answer", lambda *given: dataclasses.replace(answer(*given), loss=math.nan)
    )


@pytest.mark.slow
def test_eval_gives_no_score_that_is_not_finite(tuned, nan_f1, isoflop, monkeypatch, tmp_path):
    model, folder = tuned
    flags = [f"--gin.CHECKPOINT_PATH={model.path}", f"--gin.MIXTURE_OR_TASK_NAME={folder}"]
    flags += [f"--gin.EVAL_OUTPUT_DIR={tmp_path}"]
    assert "f1 on t is nan" in isoflop("eval", *flags, status=1).err
    with_nan_loss(monkeypatch)
    assert "loss on t is nan" in isoflop("eval", *flags, status=1).err
    assert not list(tmp_path.glob("*.json*"))


@pytest.mark.slow
def test_a_study_stores_caveats_baselines_and_statuses(corpus, nan_f1, monkeypatch, tmp_path):
    def study(folder):
        return package.Study(
            arms={"mlm": MLM}, budgets=[1e8], seeds=[0], tasks=[folder], readout="probe",
            finetune_steps=2, **tiny.keywords(corpus),
        )  # fmt: skip

    with pytest.raises(package.UserError, match="9 of 17 rows cannot be read"):
        study(task(tmp_path / "bad", validation=lines(24, 8) + [BROKEN] * 9)).run(tmp_path / "no")
    assert not list(tmp_path.glob("no/*/*/run.json"))

    folder = task(tmp_path / "t", validation=[*lines(20, 12), BROKEN])
    results = study(folder).run(tmp_path / "out")
    assert all("overlap: t (validation): 4 of 12" in cell for cell in results["caveats"])
    assert all("skipped_rows: t (validation): 1 of 13" in cell for cell in results["caveats"])
    assert results["partial"].all()
    by_metric = results.query("arm == 'mlm'").set_index("metric")
    assert list(by_metric["trivial_score"][["accuracy", "matthews"]]) == [75, 0]
    assert list(by_metric["status"] == "not_finite") == [False, True, False]
    job = tmp_path / "out" / by_metric["finetune_run"].iloc[0]
    assert "overlap" in texts(json.loads((job / "scores.json").read_text())["scores"]["accuracy"])

    # Without the broken row the examples are the same, so no job reruns, but the caveat goes.
    shutil.rmtree(folder)
    task(tmp_path / "t", validation=lines(20, 12))
    shutil.rmtree(job)
    with_nan_loss(monkeypatch)
    again = study(folder).run(tmp_path / "out")
    assert not again["caveats"].str.contains("skipped_rows").any()
    assert set(again.query("status == 'diverged'")["arm"]) == {"mlm"}

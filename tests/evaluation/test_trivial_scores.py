"""Trivial baselines, against scikit-learn's dummy, hand calculations and published figures."""

import math

import numpy as np
import pytest
from sklearn import dummy, metrics

from isoflop import objectives
from isoflop.data.rows.examples import reference_of
from isoflop.evaluation.evaluator import Evaluator
from isoflop.metrics import Metric
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.kinds import kind_named
from isoflop.tasks.kinds.classification import ClassificationKind
from isoflop.tasks.sources import open_store
from tests import tiny


def evaluator(name, vocabulary, data_dir=None, first=None):
    source = Catalog(data_dir=data_dir and str(data_dir)).task(str(name))
    store = open_store(source, "validation", vocabulary)
    return Evaluator.of(tiny.learner(objectives.MaskedLanguageModel()), source, store, first)


def table(folder, labels):
    for split in ("train", "validation"):
        rows = "".join(f"row {n},{label}\n" for n, label in enumerate(labels))
        (folder / f"{split}.csv").write_text(f"text,label\n{rows}")
    return folder


def test_labels_get_the_best_of_scikit_learns_constant_classifiers(vocabulary, tmp_path):
    labels = [1] * 3 + [0] * 9
    guesses = [
        dummy.DummyClassifier(strategy="constant", constant=c).fit(labels, labels).predict(labels)
        for c in (0, 1)
    ]
    peers = {"accuracy": metrics.accuracy_score, "f1": metrics.f1_score}
    expected = {name: 100 * max(f(labels, one) for one in guesses) for name, f in peers.items()}
    found = evaluator(table(tmp_path, labels), vocabulary).trivial_scores
    assert found == pytest.approx(expected | {"matthews": 0})
    assert evaluator(tmp_path, vocabulary, first=5).trivial_scores["accuracy"] == 60


def test_a_correlation_is_0(vocabulary, tmp_path):
    folder = table(tmp_path, [0.5, 0.5, 1.25, 2.75, 3.5, 0.125])
    assert evaluator(folder, vocabulary).trivial_scores == {"spearman": 0, "pearson": 0}


def test_tags_get_the_commonest_tags_share(vocabulary, data_dir):
    one = evaluator("ud_pos", vocabulary, data_dir)
    tags = [tag for n in range(one.examples) for tag in reference_of(one.store, n)["target"]]
    share = np.unique(tags, return_counts=True)[1].max() / len(tags)
    assert one.trivial_scores["accuracy"] == pytest.approx(100 * share)


@pytest.mark.parametrize(
    ("kind", "metric", "references", "expected"),
    [
        # The right choice is always the first, which a head cannot exploit.
        ("multiple_choice", "accuracy", [{"target": ["a"], "choices": list("abcd")}] * 7, 25),
        ("span", "em", [{"target": its} for its in ([], [], ["x"], ["y", "x"], ["z"])], 40),
        ("tagging", "f1", [{"target": ["O", "B-PER", "O"]}, {"target": ["O", "O"]}], 0),
    ],
)
def test_other_kinds_by_hand(kind, metric, references, expected):
    kind, targets = kind_named(kind), [reference["target"] for reference in references]
    (scorer,) = kind.metrics_named([metric], ["O", "B-PER"]).values()
    found = kind.trivial_score(references, lambda guess: scorer(targets, guess))
    assert found == pytest.approx(expected)


def test_a_metric_that_cannot_take_a_constant_has_no_baseline(vocabulary, tmp_path, monkeypatch):
    known, odd = ClassificationKind.metrics, Metric(lambda _, guesses: [g.odds for g in guesses])
    monkeypatch.setattr(ClassificationKind, "metrics", lambda *given: known(*given) | {"f1": odd})
    found = evaluator(table(tmp_path, "aab"), vocabulary).trivial_scores
    assert (math.isnan(found["f1"]), round(found["accuracy"])) == (True, 67)

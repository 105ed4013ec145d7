"""Against the t5 package, on t5-small's real predictions where there are any."""

import json
import random

import pandas as pd
import pytest

from isoflop.data.readers.text_files import ReadWarnings
from isoflop.metrics.averages import complete_averages
from isoflop.tasks.built_in import BUILT_IN
from isoflop.tasks.kinds import kind_named
from isoflop.tasks.kinds.base import target_of

T5_NAMES = {
    "matthews_corrcoef": "matthews", "pearson_corrcoef": "pearson", "exact_match": "em",
    "spearman_corrcoef": "spearman", "mean_3class_f1": "f1",
}  # fmt: skip


def scored(real, vocabulary, name, texts_of, split="validation"):
    """The references, the generated texts, and isoflop's scores of them."""
    dataset = BUILT_IN[name](str(real / "data"))
    declared, examples = dataset.declaration, list(dataset.read(split, ReadWarnings()))
    texts = texts_of([kind_named(declared.kind).text(declared, example) for example in examples])
    references = [
        kind_named(declared.kind).reference(declared, example) for example in examples[: len(texts)]
    ]
    guesses = [
        kind_named(declared.kind).read_text(text, reference, declared.labels, vocabulary)
        for text, reference in zip(texts, references, strict=True)
    ]
    targets = [target_of(reference, written=True) for reference in references]
    metrics = kind_named(declared.kind).metrics_named(declared.metrics, declared.labels, name)
    return references, texts, {key: metric(targets, guesses) for key, metric in metrics.items()}


def by_t5(functions, targets, guesses):
    found = {key: value for f in functions for key, value in f(targets, list(guesses)).items()}
    return {T5_NAMES.get(key, key): pytest.approx(value) for key, value in found.items()}


def released(real, key):
    return json.loads((real / "reference/t5_small_predictions.json").read_text())[key][
        "predictions"
    ]


def muddled(pairs):
    """Mostly right, with other examples' answers and text that is no label."""
    chance = random.Random(0)
    return [
        chance.choice([target] * 3 + [chance.choice(pairs)[1], "hamburger"]) for _, target in pairs
    ]


@pytest.mark.parametrize("texts", ["released", "muddled"])
@pytest.mark.parametrize("task", ["cola", "sst2", "mrpc", "rte", "stsb"])
def test_glue(real, vocabulary, task, texts):
    from t5.data import glue_utils, postprocessors

    texts_of = muddled if texts == "muddled" else lambda _: released(real, task)
    references, texts, ours = scored(real, vocabulary, f"glue_{task}", texts_of)
    labels = BUILT_IN[f"glue_{task}"].declaration.labels

    def read(text):
        if labels:
            return postprocessors.string_label_to_class_id(text, labels)
        return postprocessors.string_to_float(text)

    targets = [read(reference["target"]) for reference in references]
    theirs = by_t5(glue_utils.get_glue_metric(task), targets, list(map(read, texts)))
    assert {name: ours[name] for name in theirs} == theirs


@pytest.mark.parametrize("task", ["cb", "copa", "multirc", "record", "wsc"])
def test_super_glue(real, vocabulary, task):
    from t5.data import glue_utils, postprocessors
    from t5.evaluation import metrics

    name, split = f"super_glue_{task}", "train" if task == "record" else "validation"
    texts_of = (lambda _: released(real, task)) if task == "copa" else muddled
    references, texts, ours = scored(real, vocabulary, name, texts_of, split)
    labels = BUILT_IN[name].declaration.labels
    if task == "record":
        functions, targets, guesses = [metrics.squad], [r["target"] for r in references], texts
    else:
        functions = [metrics.accuracy] if task == "wsc" else glue_utils.get_super_glue_metric(task)
        targets = [labels.index(reference["target"]) for reference in references]
        guesses = [postprocessors.string_label_to_class_id(text, labels) for text in texts]
    if task == "multirc":
        targets = [
            {"value": t, "group": r["id"][1]} for t, r in zip(targets, references, strict=True)
        ]
        guesses = [{"value": guess} for guess in guesses]
    if task == "wsc":
        examples = [{"targets_pretokenized": reference["referent"]} for reference in references]
        guesses = list(map(postprocessors.wsc_simple, texts, examples))
    assert ours == by_t5(functions, targets, guesses)


def test_squad_bleu_and_rouge(real, vocabulary):
    from t5.evaluation import metrics

    references, texts, ours = scored(
        real, vocabulary, "squad_v1", lambda _: released(real, "squad")
    )
    assert ours == by_t5([metrics.squad], [r["written_target"] for r in references], texts)
    references, texts, ours = scored(
        real, vocabulary, "wmt_ende", lambda _: released(real, "wmt_ende")
    )
    assert ours == by_t5([metrics.bleu], [r["target"] for r in references], texts)

    def leads(pairs):
        return [" . ".join(article.split(". ")[:3]) for article, _ in pairs[:20]]

    references, texts, ours = scored(real, vocabulary, "cnn_dailymail", leads, "test")
    # Over several examples t5 gives a bootstrap's median, which is random.
    each = [metrics.rouge([r["target"]], [text]) for r, text in zip(references, texts, strict=True)]
    assert ours == pytest.approx(pd.DataFrame(each).mean().to_dict())


def test_squad_2_by_hand():
    metrics = kind_named("span").metrics_named(["em", "f1"], [], "squad_v2")
    targets, guesses = [[], [], ["The Big Cat", "cat"], ["a dog"]], ["", "cat", "big, red cat", ""]
    assert metrics["em"](targets, guesses) == 25
    assert metrics["f1"](targets, guesses) == pytest.approx(100 * (1 + 0 + 0.8 + 0) / 4)


def test_the_averages():
    from t5.evaluation import eval_utils

    chance, ours, theirs = random.Random(0), {}, {}
    for tag, metric in eval_utils.METRIC_NAMES.items():
        if "glue" in tag and "average" not in tag:
            task, _, name = tag.partition("/")
            score = task.split("_v")[0], T5_NAMES.get(name, name)
            ours[score] = theirs[metric.name] = chance.uniform(0, 100)
    table = eval_utils.compute_avg_glue(pd.DataFrame([theirs])).iloc[0]
    found = {
        name: sum(weight * ours[score] for score, weight in weights.items())
        for name, weights in complete_averages(set(ours)).items()
    }
    electra = ["CoLA", "SST-2", "MRPC (accuracy)", "STSB (Spearman)", "QQP (accuracy)", "MNLIm"]
    assert found == {
        "glue_t5_average": pytest.approx(table["Average GLUE Score"]),
        "super_glue_t5_average": pytest.approx(table["Average SuperGLUE Score"]),
        "glue_electra_average": pytest.approx(table[[*electra, "QNLI", "GLUE RTE"]].mean()),
    }
    assert list(complete_averages(set(ours) - {("glue_rte", "accuracy")})) == [
        "super_glue_t5_average"
    ]

"""A tagger of entities through `eval` and `infer`."""

import dataclasses
import json

import jax
import pytest
import seqeval.metrics
from etils import epath

from isoflop.interop import portable
from isoflop.interop.portable import Portable
from isoflop.tasks.kinds.tagging import Tagging, TaggingKind
from isoflop.tasks.prompts import Prompt
from tests import tiny

LABELS = ("I-per", "B-MISC", "O", "B-LOC", "B-per")
HEAD = Tagging(labels=LABELS, input_length=8)
SENTENCES = [
    "the/B-PER cook/I-PER finds/O a/O horse/B-LOC near/O the/B-ORG market/I-ORG " * 3,
    "a/O teacher/B-PER opens/O",
    "city/B-LOC river/B-LOC window/O every/O story/B-PER",
]


def test_any_tagger_is_scored_by_the_names_of_its_tags_on_every_word(isoflop, vocabulary, tmp_path):
    model = dataclasses.replace(tiny.BERT, stacks="encoder")
    params = tiny.any_weights(portable.shapes_under(HEAD, model, vocabulary.ids))
    # Without biases its tags vary from word to word.
    params = jax.tree.map_with_path(lambda path, x: x * (path[-1].key != "bias"), params)
    Portable(model, vocabulary, HEAD, params).save(epath.Path(tmp_path / "model"), "a test")
    (folder := tmp_path / "people").mkdir()
    files = ["\n".join(one.split()).replace("/", " ") + "\n\n" for one in SENTENCES]
    (folder / "train.conll").write_text("".join(files[1:]) + "a B-PER\nb I-PER\n")  # It has no ORG.
    (folder / "dev.conll").write_text("".join(files))
    flags = f"--gin.CHECKPOINT_PATH={tmp_path}/model", f"--gin.MIXTURE_OR_TASK_NAME={folder}"

    isoflop("eval", *flags, f"--gin.EVAL_OUTPUT_DIR={tmp_path}/scores")
    lines = (tmp_path / "scores/people.predictions.jsonl").read_text().splitlines()
    guesses = [json.loads(line)["prediction"] for line in lines]
    targets = [[word.split("/")[1] for word in one.split()] for one in SENTENCES]
    assert list(map(len, guesses)) == [24, 3, 5]  # A row holds six tokens.
    scores = json.loads((tmp_path / "scores/metrics.json").read_text())["people"]
    assert 0 < scores["f1"] == pytest.approx(100 * seqeval.metrics.f1_score(targets, guesses))
    assert "people has no MISC, so" in scores["caveats"]
    assert "the model knows no ORG, so" in scores["caveats"]

    # `infer` knows nothing of the task's numbering.
    results = list(map(json.loads, isoflop("infer", *flags).out.splitlines()))
    assert [[tag.upper() for tag in result["prediction"]] for result in results] == guesses
    for result in results:
        spans = seqeval.metrics.sequence_labeling.get_entities(result["prediction"])
        expected = [(kind, " ".join(result["inputs"][a : b + 1])) for kind, a, b in spans]
        assert [(one["type"], one["text"]) for one in result["entities"]] == expected


def test_the_loss_follows_the_heads_numbering(vocabulary, tmp_path):
    store = tiny.store_of(
        tmp_path, [{"first": [5, 6, 7], "word_starts": [0, 1, 2], "labels": [0, 1, 2]}]
    )
    store.about.update(kind="tagging", labels=["O", "B-LOC", "B-ORG"])
    model = dataclasses.replace(tiny.BERT, stacks="encoder")
    outside, place, unknown = HEAD.rows(store, model, vocabulary.ids).columns["labels"][0, 1:4]
    assert (LABELS[outside], LABELS[place], unknown < 0) == ("O", "B-LOC", True)


def test_a_tagger_that_shares_no_type_with_the_task_cannot_answer_it():
    labels_for = TaggingKind().labels_for
    assert labels_for(LABELS, ["O", "B-person"]) is None
    assert labels_for(LABELS, ["NOUN", "VERB"]) is None
    assert labels_for(["verb", "X", "noun"], ["NOUN", "VERB"]) == ["VERB", "X", "NOUN"]


def test_entities_in_running_text_come_without_their_punctuation():
    text = ' Did  "Ada Byron\'s" son (of St. Ives, U.S.) come?'
    prompt, kind = Prompt({}, text, None, "a test"), TaggingKind()
    words = kind.example_of(prompt, HEAD).texts
    assert " ".join(words) == 'Did " Ada Byron \'s " son ( of St . Ives , U.S. ) come ?'
    known = {"Ada": "B-per", "Byron": "I-per", "U.S.": "B-LOC"}
    result = kind.result(prompt, HEAD, [known.get(word, "O") for word in words])
    assert result["prediction"] == ["O", "B-per", "I-per", "O", "O", "O", "O", "B-LOC", "O"]
    assert result["entities"] == [
        {"type": "per", "text": "Ada Byron", "start": 7, "end": 16},
        {"type": "LOC", "text": "U.S.", "start": 38, "end": 42},
    ]

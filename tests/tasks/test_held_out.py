"""No text is on both sides of the split of a training set."""

import importlib
import json
import random
import sys

import numpy as np
import pytest

from isoflop.data.rows.examples import reference_of
from isoflop.tasks import held_out
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.sources import open_store
from tests import made_up, tiny

WORDS = sorted({word for text in made_up.documents(100) for word in text.split()} - {"."})
ROWS = range(400)


def text(name, words=6):
    return " ".join(random.Random(name).choices(WORDS, k=words))


def passage(number):
    return text(f"passage {number}", 40)


def marked(words, place):
    return " ".join(f"*{w}*" if n == place else w for n, w in enumerate(words.split()))


@pytest.fixture
def stored(vocabulary, tmp_path):
    def store(examples, fields=("first", "second"), about=lambda _: {}):
        records = [
            dict(zip(fields, vocabulary.encode(texts), strict=False))
            | {"reference": list(json.dumps(about(number)).encode())}
            for number, texts in enumerate(examples)
        ]
        made = tiny.store_of(tmp_path, records)
        vocabulary.save(made.folder)
        return made

    return store


def on_both_sides(groups, held):
    groups = np.array(groups)
    return set(groups[held]) & set(groups[~held])


# For each row, its texts and the group that it belongs to.
CASES = {
    "a premise": lambda n: ([passage(n // 3), text(n)], n // 3),
    "a passage after its question": lambda n: ([text(n), passage(n // 20)], n // 20),
    "a question with several passages": lambda n: ([text(n // 4), passage(n)], n // 4),
    "a repeated text": lambda n: ([text(n % 150)], n % 150),
    "a pair both ways round": lambda n: ([text(n), text(n ^ 1)], n // 2),
    "another word marked": lambda n: ([marked(text(n // 4), n % 4), text(f"{n}", 3)], n // 4),
    "twins": lambda n: ([f"{passage(n // 2)} {text(n)}"], n // 2),
    "three hypotheses for all": lambda n: ([passage(n // 3), text(n % 3)], n // 3),
    "a few long passages": lambda n: ([passage(n % 8), text(n)], n % 8),
    "one giant group": lambda n: ([passage(max(n // 2, 150)), text(n)], max(n // 2, 150)),
    "a chain through all": lambda n: ([passage(n // 2), text((n + 1) // 2)], n // 2),
}


@pytest.mark.parametrize("case", CASES)
def test_a_group_is_never_split(stored, case):
    examples, groups = zip(*map(CASES[case], ROWS), strict=True)
    store = stored(examples)
    held = held_out.choose(None, store, "groups")
    assert not on_both_sides(groups, held)
    assert 38 <= held.sum() <= 50
    assert on_both_sides(groups, held_out.choose(None, store, "rows"))
    assert held_out.identity({"task": held})


def test_a_passage_is_found_inside_a_written_input(stored):
    store = stored([[f"{text(n)} {passage(n // 5)}"] for n in ROWS], ["inputs"])
    assert not on_both_sides([n // 5 for n in ROWS], held_out.choose(None, store, "groups"))


def test_what_a_metric_scores_together_stays_together(stored):
    store = stored([[text(n)] for n in ROWS], about=lambda n: {"group": f"q{n // 4}"})
    assert not on_both_sides([n // 4 for n in ROWS], held_out.choose(None, store, "groups"))


@pytest.mark.parametrize(
    "example",
    [
        lambda n: [text(n)],
        lambda n: [passage(0), text(n)],
        lambda n: [passage(n), text(n % 12, 2)],
        lambda n: [f"{passage(n % 5)} {text(n, 20)}"],
        lambda n: [text(0)],
    ],
    ids=["nothing shared", "one passage", "topics", "instructions", "all alike"],
)
def test_without_groups_the_split_and_the_key_are_by_row(stored, example):
    store = stored(list(map(example, ROWS)))
    held = held_out.choose(None, store, "groups")
    assert (held == held_out.choose(None, store, "rows")).all()
    assert (held.sum(), held_out.identity({"task": held})) == (40, {})


def test_an_edit_to_a_data_sets_own_groups_is_followed(stored, tmp_path, monkeypatch):
    store = stored([[text(n)] for n in ROWS])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for size in (4, 7):
        (tmp_path / "grouped_rows.py").write_text(
            "from isoflop.data.dataset import Dataset\n"
            "class Rows(Dataset):\n"
            "    read, source_fingerprint = None, lambda self, split: 'the same files'\n"
            f"    def groups(self, split): return [n // {size} for n in {ROWS}]\n"
        )
        monkeypatch.delitem(sys.modules, "grouped_rows", raising=False)
        held = held_out.choose(importlib.import_module("grouped_rows").Rows(), store, "groups")
        assert not on_both_sides([n // size for n in ROWS], held)


@pytest.mark.slow
def test_no_winograd_schema_is_on_both_sides(real, vocabulary):
    lines = (real / "data/superglue/WSC/train.jsonl").read_text().splitlines()
    passages = [json.loads(line)["text"] for line in lines]
    source = Catalog(data_dir=str(real / "data")).task("super_glue_wsc")
    store = open_store(source, "train", vocabulary)
    assert on_both_sides(passages, held_out.choose(None, store, "rows"))
    assert not on_both_sides(passages, held_out.choose(None, store, "groups"))


def test_star_is_held_out_by_video(real, vocabulary):
    source = Catalog(data_dir=str(real / "data")).task("star_blind")
    store = open_store(source, "train", vocabulary)
    sample = json.loads((real / "data/star/sel_examples.json").read_text())
    video_of = {question["question_id"]: question["video_id"] for question in sample}
    videos = [video_of[reference_of(store, n)["id"]] for n in range(len(store))]
    assert on_both_sides(videos, held_out.choose(source, store, "rows"))
    assert not on_both_sides(videos, held_out.choose(source, store, "groups"))

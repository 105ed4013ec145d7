"""M2 files, parallel files and synthetic errors as tasks."""

import gzip
import random

import numpy as np
import pytest
from etils import epath

from isoflop.contrib.gec import synthetic
from isoflop.contrib.gec.annotated import read_m2
from isoflop.contrib.gec.datasets import Conll14, Corrections
from isoflop.contrib.gec.rows import EditRows
from isoflop.data.dataset import Example
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.rows.framing import Framing
from isoflop.errors import UserError
from isoflop.tasks import records
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.kinds import kind_named
from isoflop.tasks.tables.columns import Columns

M2 = """\
S He go to the school
A 1 2|||SVA|||goes||went|||REQUIRED|||-NONE-|||0
A 3 4|||Det|||-NONE-|||REQUIRED|||-NONE-|||0
A -1 -1|||noop|||-NONE-|||REQUIRED|||-NONE-|||1

S

S A S
A 1 1|||Other|||||||REQUIRED|||-NONE-|||0

S Fine .
"""
PAIRS = [("He go to the school", "He goes to school"), ("He go to the school",) * 2]
PAIRS += [("A S", "A | S"), ("Fine .", "Fine .")]


def pairs(dataset, split="train"):
    return [(*example.texts, *example.labels) for example in dataset.read(split, ReadWarnings())]


@pytest.mark.parametrize(
    "content",
    [
        M2.encode(),
        M2.replace("\n", "\r\n").encode(),
        M2.replace("\n\n", "\n").strip().encode("utf-8-sig"),
        gzip.compress(M2.replace("\n", " \n\n").encode()),
    ],
)
def test_a_folder_of_m2_files_is_a_task_however_they_were_saved(tmp_path, content):
    for split in ("train", "dev"):
        (tmp_path / f"{split}.m2").write_bytes(content)
    dataset = Catalog().task(str(tmp_path))
    assert pairs(dataset) == PAIRS
    scored = list(dataset.read("validation", ReadWarnings()))
    assert [example.texts[0] for example in scored] == [PAIRS[0][0], "", "A S", "Fine ."]
    assert scored[0].about["target"]["edits"] == (((1, 2, ("goes", "went")), (3, 4, ("",))), ())
    errorful = Catalog(corrections=Corrections(only_errorful=True)).task(str(tmp_path))
    assert pairs(errorful) == PAIRS[::2]
    assert errorful.source_fingerprint("train") != dataset.source_fingerprint("train")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("A 1 2|||SVA|||", "A 1 2|||", ":2 is neither"),
        ("A 3 4", "A 3 6", ":3: 3 to 6 is no stretch of its sentence, which has 5 words"),
        ("A 3 4", "A 4 3", ":3: 4 to 3"),
        ("A 3 4", "A x 4", ":3 is neither"),
        ("S He go to the school\n", "", ":1: an edit comes before any sentence"),
        ("S Fine", "Fine", ":11 is neither"),
        (M2[M2.index("REQUIRED") :], "REQ", ":2 is neither"),
        (M2, "\n", " has no sentence"),
    ],
)
def test_a_broken_m2_file_names_its_line(tmp_path, old, new, complaint):
    (tmp_path / "a.m2").write_text(M2.replace(old, new))
    with pytest.raises(UserError, match=f"a.m2{complaint}"):
        list(read_m2(epath.Path(tmp_path / "a.m2"), ReadWarnings()))


def test_overlapping_edits_are_reported(tmp_path):
    (tmp_path / "a.m2").write_text(M2.replace("A 3 4", "A 1 4"))
    first, *_ = read_m2(epath.Path(tmp_path / "a.m2"), notes := ReadWarnings())
    assert first.references[0] == tuple("He goes to the school".split())
    assert notes.messages()[0].endswith("a.m2:3")


def test_parallel_text_is_split_into_words(tmp_path):
    for split in ("train", "dev"):
        (tmp_path / f"{split}.src").write_text("He don't.\n\nGo\n")
        (tmp_path / f"{split}.tgt").write_text("He doesn't.\n\nGo!\n")
    dataset = Catalog(columns=Columns(kind="correction")).task(str(tmp_path))
    assert pairs(dataset) == [("He do n't .", "He does n't ."), ("Go", "Go !")]
    assert kind_named(dataset.declaration.kind).text(
        dataset.declaration, Example(("Go",), ("Go !",))
    ) == ("correct: Go", "Go !")
    (tmp_path / "dev.tgt").write_text("He doesn't.\n")
    with pytest.raises(UserError, match=r"dev.src has 3 lines and .*dev.tgt has 1"):
        pairs(dataset, "validation")


def test_the_benchmarks_train_once_on_each_training_file_and_on_no_other(tmp_path):
    names = "ABC.train.gold.m2", "A.train.gold.m2", "ABCN.dev.gold.m2"
    files = [*(f"wi/m2/{name}" for name in names), "conll14/test.m2", "fce/fce.train.m2"]
    for name in [*files, "fce/fce.train.m2.gz"]:
        (tmp_path / "gec" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "gec" / name).write_text(f"S {name}\n")
    assert [source for source, _ in pairs(Conll14(str(tmp_path)))] == [files[4], files[0]]
    with pytest.raises(UserError, match=r"needs gec/conll14.* DATA_DIR, which is not set"):
        Conll14(None).files("validation")


@pytest.mark.parametrize("kind", synthetic.MISTAKES)
def test_each_kind_of_error_is_made(kind):
    words = "The well-known children , who are in Paris , wrote letters .".split()
    made = {
        " ".join(synthetic.with_errors(words, 0, {kind: 1}, random.Random(n))) for n in range(200)
    }
    assert " ".join(words) not in made
    usual = {
        "article": "well-known children", "preposition": "are on Paris", "noun_number": "letter .",
        "verb_form": "written", "confusion": "who is", "helper": "who in", "spelling": "chlidren",
        "punctuation": "children who", "case": "paris", "hyphen": "well known", "repeat": "in in",
    }  # fmt: skip
    assert any(usual[kind] in text for text in made)


def test_synthetic_errors_follow_their_settings(corpus):
    def task(**options):
        corrections = Corrections(clean_text=str(corpus), **options)
        return Catalog(corrections=corrections).task("gec_synthetic")

    first, again, other = (pairs(task(sentences=50, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other
    assert [right for _, right in first] == [right for _, right in other]
    assert len(first) == 50
    assert all(wrong != right for wrong, right in first)
    assert max(len(right.split()) for _, right in pairs(task(most_words=6))) == 6
    assert task().source_fingerprint("train") != task(error_rate=0.2).source_fingerprint("train")
    with pytest.raises(UserError, match="Did you mean article"):
        task(weights={"articles": 1})


@pytest.mark.parametrize("with_cls", [True, False])
def test_every_word_has_its_tag_in_one_row_however_long_the_sentence(vocabulary, with_cls):
    source = "cook find the ő film".split() * 6
    target = ["The", *"cook finds the ő horse".split(), *source[5:-1]]
    example = Example((" ".join(source),), (" ".join(target),), about={"target": {}})
    store = records.as_fields(list(records.records_of(Conll14.declaration, [example], vocabulary)))
    tags = "$KEEP", "$UNKNOWN", "$APPEND_The", "$VERB_FORM_VB_VBZ", "$DELETE"
    rows = EditRows(store, Framing.of(vocabulary.ids, with_cls), 16, tags)
    batch = rows.take(np.arange(len(rows)))
    start = 0 if with_cls else batch["length"][0] - 1
    assert len(rows) > 2
    assert batch["labels"][0, start] == 2
    batch["labels"][0, start] = -1
    marked = batch["labels"] >= 0
    assert batch["labels"][marked].tolist() == [0, 3, 0, 0, 1, *[0] * 24, 4]
    assert batch["tokens"][marked].tolist() == [p[0] for p in vocabulary.encode_words(source)]

import json

import pytest

import isoflop
from isoflop.workflows import data_summary
from tests import made_up

TRAIN = (
    "id,premise,hypothesis,label\n"
    "1,a b c d e f g h i j,k l,yes\n"
    '2,"m, n",o,no\n'
    "3,p,q,yes\n"
    "4,r,s,NA\n"
    "5,too,many,cells,here\n"
    "6,[red]\x1b]0;t\x07,u,no\n"
)


@pytest.fixture
def task(tmp_path):
    (folder := tmp_path / "pairs").mkdir()
    (folder / "train.csv").write_text(TRAIN)
    (folder / "dev.csv").write_text("premise,hypothesis,label\nv,w,no\n")
    (folder / "test.csv").write_text("premise,hypothesis\nx,y\n")
    return folder


def test_a_table_is_described_without_a_vocabulary(task):
    summary = isoflop.summarise_data(task, feature_lengths={"inputs": 9}, examples=1)
    assert (summary.kind, summary.unit) == ("classification", "words")
    assert summary.columns == {"text": ("premise", "hypothesis"), "label": ("label",)}
    train, validation, test = summary.splits.values()
    assert (train.files, train.classes) == ((f"{task}/train.csv",), {"no": 2, "yes": 2})
    assert (train.lengths["min"], train.lengths["max"], train.cut) == (2, 12, 2)
    assert sorted(note.rpartition(":")[2] for note in train.notes) == ["5", "6"]
    assert (validation.classes, test.examples, test.unlabelled) == ({"no": 1, "yes": 0}, 1, 1)
    assert summary.rows == (
        (("row", "[CLS] a b c d [SEP] k l [SEP]"), ("cut", "6 more do not fit"), ("target", "yes")),
    )


def test_the_command_prints_it_and_a_users_text_stays_text(isoflop, task):
    out = isoflop("show", task, "--examples=4", "--gin.TASK_FEATURE_LENGTHS={'inputs': 20}").out
    for part in ("pairs: classification", "from 'premise' and 'hypothesis'", "A row has 20 words"):
        assert part in out
    assert "[ red ] \\x1b ] 0 ; t\\x07 [SEP]" in out
    assert "\x1b" not in out


def test_a_misspelt_task_is_not_looked_for_as_a_corpus():
    with pytest.raises(isoflop.UserError, match="Did you mean glue_stsb"):
        isoflop.summarise_data("glue_stsbb")


def test_a_long_sentence_to_tag_is_divided_and_not_cut(data_dir):
    summary = isoflop.summarise_data("ud_pos", data_dir=data_dir, feature_lengths={"inputs": 10})
    sentences = (data_dir / "ud/xx-ud-dev.conllu").read_text().strip().split("\n\n")
    split = summary.splits["validation"]
    assert (split.examples, split.classes["PUNCT"], split.cut) == (51, 51, 0)
    assert split.divided == sum(sentence.count("\n") > 8 for sentence in sentences) > 0
    assert summary.rows[0][-1][1].endswith(" ./PUNCT")


@pytest.mark.parametrize("name", ["race", "squad_v2", "wmt_ende", "glue_stsb"])
def test_every_kind_of_built_in_task_is_shown(isoflop, benchmarks, name):
    out = isoflop("show", name, f"--gin.DATA_DIR={benchmarks}").out
    assert "\nrow " in out
    assert "\ntarget " in out


def test_a_corpus_is_measured_in_its_vocabulary_and_a_large_one_only_in_part(
    corpus, vocabulary, tmp_path, monkeypatch
):
    (file := tmp_path / "words.model").write_bytes(vocabulary.model)
    texts = [json.loads(line)["text"] for line in (corpus / "text.jsonl").open()]
    splits = isoflop.summarise_data(corpus, vocabulary=file).splits.values()
    assert sum(split.examples for split in splits) == len(texts)
    assert max(s.lengths["max"] for s in splits) == max(map(len, vocabulary.encode(texts)))
    monkeypatch.setattr(data_summary, "_CORPUS_CHARACTERS", 5000)
    summary = isoflop.summarise_data(corpus)
    assert not summary.splits["train"].complete
    assert summary.splits["train"].examples < 100
    assert summary.rows[0] == (("text", made_up.documents(1)[0]),)

"""Tagging tasks from users' files, however they were saved."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from etils import epath

from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.built_in import BUILT_IN
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.prompt_reader import PromptReader
from isoflop.tasks.tables.columns import Columns
from isoflop.tasks.tables.folder import as_trained
from isoflop.tasks.tables.remembered import Remembered
from isoflop.tasks.tagged.folder import TaggedFolder

SENTENCES = [
    [("#", "O"), ("Ada", "B-PER"), ("Byron", "I-PER"), ("left", "O"), ("Zürich", "B-LOC")],
    [("#rain", "O"), ("in", "O"), ('"', "O"), ("Oslo", "B-LOC"), (",", "O"), ("it's", "O")],
    [("1", "O"), ("word", "O"), ("#", "O"), ("[", "O"), ("Bo", "B-PER"), ("\\", "O")],
]
EXPECTED = [tuple(zip(*sentence, strict=True)) for sentence in SENTENCES]
TAGS = ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")


def conll(row="{word}\t{tag}", before="", after="\n", sentences=SENTENCES):
    return "".join(
        before
        + "".join(row.format(n=n, word=w, tag=t) + "\n" for n, (w, t) in enumerate(words, 1))
        + after
        for words in sentences
    )


def task(folder, train, validation=None, name="{}.txt", encoding="utf-8", **columns):
    for split, text in (("train", train), ("dev", validation or train)):
        content = text.encode(encoding)
        zipped = name.endswith("gz")
        (folder / name.format(split)).write_bytes(gzip.compress(content) if zipped else content)
    return Catalog(columns=Columns(**columns), encoding=encoding).task(str(folder))


def read(dataset, split="validation", warned=()):
    warnings = ReadWarnings()
    found = [(example.texts, example.labels) for example in dataset.read(split, warnings)]
    assert len(warnings.messages()) == len(warned), warnings.messages()
    assert all(part in " ".join(warnings.messages()) for part in warned), warnings.messages()
    return found


CLEAN = conll()
CONLL_U = conll("{n}\t{word}\t_\tX\t_\t_\t0\tdep\t_\tSpaceAfter=No|NER={tag}", "# text = a b\n")
FORMS = {
    "tabs": CLEAN,
    "spaces": conll("{word} {tag}"),
    "aligned": conll("  {word:12}{tag}  "),
    "padded by a spreadsheet": conll("{word}\t{tag}\t\t", after="\t\t\t\n"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n\n" + conll(after="\n \n\t\n").rstrip(),
    "tag first": conll("{tag}\t{word}"),
    "2003": conll("{word} NN B-NP {tag}", before="-DOCSTART- -X- -X- O\n\n"),
    "uner": conll("{n}\t{word}\t{tag}\t-\t-", before="# sent_id = 1\n# text = a b\n"),
    "numbered, without empty lines": conll("{n}\t{word}\t{tag}", after=""),
    "comments": conll("{word} _ _ {tag}", before="# id 52\tdomain=en\n# sent_id = 1\n"),
    "comments as wide as a row": conll("{word} _ _ {tag}", before="# id 52 domain=en\n"),
    "joined with headers": conll(before="Token\tNER tag\n", after=""),
    "a title": "Entities\nof my data\nword\ttag\n" + CLEAN,
    "tag first, with a header and a note": "tag\tnote\ttoken\n" + conll("{tag}\tx{n}\t{word}"),
    "all quoted": conll('"{word}"\t"{tag}"').replace('"""', '""""'),
    "saved by a spreadsheet": CLEAN.replace('"', '""""'),
    "lower case": conll().replace("\tO", "\to").replace("B-", "b-"),
    "underscores": CLEAN.replace("B-", "B_").replace("I-", "I_"),
    "suffixes": CLEAN.replace("B-PER", "PER-B").replace("I-PER", "PER-I").replace("B-LOC", "LOC-B"),
    "blank for outside": CLEAN.replace("\tO\n", "\t_\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_conll_reads_the_same_however_it_was_saved(tmp_path, form):
    dataset = task(tmp_path, FORMS[form])
    assert read(dataset) == read(dataset, "train") == EXPECTED
    assert dataset.declaration.labels == ("O", "B-LOC", "B-PER", "I-PER")
    assert dataset.declaration.metrics == ("f1", "precision", "recall")


@pytest.mark.parametrize("name", ["{}.tsv", "xx-ud-{}.iob2.gz", "eng.{}", "{}.conll"])
def test_conll_goes_by_many_names(tmp_path, name):
    (tmp_path / "README.md").write_text("How to train O\n")
    assert read(task(tmp_path, CLEAN, name=name)) == EXPECTED


@pytest.mark.parametrize("header", [[], [("token", "tag")]])
@pytest.mark.parametrize("separator", ",;")
def test_a_word_a_row_in_csv_is_no_classification_of_words(tmp_path, header, separator):
    rows = [*header, *(row for sentence in SENTENCES for row in (*sentence, ("", "")))]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    assert read(task(tmp_path, text.getvalue(), name="{}.csv")) == EXPECTED


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (("sentence_id", "words", "labels"), lambda s, n, word, tag: (s, word, tag)),
        (("Tag", "Word", "sent_id"), lambda s, n, word, tag: (tag, word, f"doc-{s}")),
        (
            ("Sentence #", "Word", "POS", "Tag"),
            lambda s, n, word, tag: ("" if n else f"Sentence: {s + 1}", word, "NN", tag),
        ),
    ],
)
def test_a_column_of_ids_parts_the_sentences(tmp_path, header, row):
    rows = [row(s, n, *pair) for s, words in enumerate(SENTENCES) for n, pair in enumerate(words)]
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    assert read(task(tmp_path, text.getvalue(), name="{}.csv")) == EXPECTED


def test_entity_tags_without_sentences_are_no_classes(tmp_path):
    rows = "".join(json.dumps({"word": w, "label": t}) + "\n" for s in SENTENCES for w, t in s)
    with pytest.raises(UserError, match="no sentences"):
        read(task(tmp_path, rows, name="{}.jsonl"))


def test_running_text_with_an_entity_tag_for_each_word_is_tagged(tmp_path):
    rows = [("text", "labels"), *((" ".join(words), " ".join(tags)) for words, tags in EXPECTED)]
    csv.writer(text := io.StringIO()).writerows(rows)
    assert read(task(tmp_path, text.getvalue(), name="{}.csv")) == EXPECTED


def test_a_header_tells_the_columns_of_each_file(tmp_path):
    other = "tag\tnote\tword\n" + conll("{tag}\tx\t{word}")
    assert read(task(tmp_path, "word\ttag\n" + CLEAN, other)) == EXPECTED


def test_encoding_applies(tmp_path):
    assert read(task(tmp_path, CLEAN, encoding="utf-16")) == EXPECTED
    with pytest.raises(UserError, match=r"train\.txt:1 .*ENCODING"):
        Catalog().task(str(tmp_path))


def test_conll_u_gives_parts_of_speech_or_the_column_that_is_named(tmp_path):
    text = CONLL_U.replace("2\tAda", "2-3\tAda's\t_\t_\t_\t_\t_\t_\t_\t_\n2\tAda")
    dataset = task(tmp_path, text, name="{}.conllu")
    assert read(dataset) == [(words, ("X",) * len(words)) for words, _ in EXPECTED]
    assert dataset.declaration.metrics == ("accuracy",)
    assert (
        read(task(tmp_path, text.replace("|NER=O", ""), name="{}.conllu", label="NER")) == EXPECTED
    )


def test_plain_tags_get_accuracy_and_bare_types_are_entities(tmp_path):
    plain = [[(word, "#" if word == "#" else "NN") for word, _ in one] for one in SENTENCES]
    dataset = task(tmp_path, conll(sentences=plain))
    assert read(dataset) == [tuple(zip(*one, strict=True)) for one in plain]
    assert dataset.declaration.metrics == ("accuracy",)
    bare = task(tmp_path, CLEAN.replace("B-", "").replace("I-", ""))
    assert read(bare)[0][1] == ("O", "I-PER", "I-PER", "O", "I-LOC")


def test_two_columns_of_entities_are_refused_until_one_is_named(tmp_path):
    nested = conll("{n}\t{word}\t{tag}\tO").replace("I-PER\tO", "I-PER\tB-ORG")
    with pytest.raises(UserError, match=r"Columns\.label=.*3.*  or  .*Columns\.label=.*4"):
        read(task(tmp_path, nested))
    assert read(task(tmp_path, nested, label="3")) == EXPECTED


@pytest.mark.parametrize(
    ("validation", "cause"),
    [
        (CLEAN.replace("\n", "\n\n"), "empty line after every word"),
        (conll(after="") * 80, "empty line after each sentence"),
        (conll("{word} NN {tag}"), "The training set has 2"),
        (conll("{word}/{tag}"), "1 columns"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, validation, cause):
    with pytest.raises(UserError, match=cause):
        read(task(tmp_path, CLEAN, validation))


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("Byron\tI-PER", "Byron", "line without 2 columns (1): "),
        ("I-PER", "PER", "not O, B-TYPE"),
        ("#\tO\nAda", "My data\n#\tO\nAda", "not O, B-TYPE"),
    ],
)
def test_a_broken_sentence_is_counted_with_its_line(tmp_path, old, new, warning):
    assert read(task(tmp_path, CLEAN, CLEAN.replace(old, new)), warned=[warning]) == EXPECTED[1:]


def test_a_type_that_only_validation_has_is_kept_and_one_in_other_letters_is_respelt(tmp_path):
    dataset = task(
        tmp_path, CLEAN, CLEAN.replace("PER", "per").replace("Oslo\tB-LOC", "Oslo\tB-ORG")
    )
    first, second, _ = read(dataset, warned=["'B-ORG', which the training set lacks (1)"])
    assert (first, second[1][3]) == (EXPECTED[0], "B-ORG")


def test_test_stands_in_for_validation_and_may_withhold_its_tags(tmp_path):
    task(tmp_path, CLEAN)
    (tmp_path / "test.txt").write_text(conll("{word}"))
    withheld = read(Catalog().task(str(tmp_path)), "test")
    assert withheld == [(words, (None,) * len(words)) for words, _ in EXPECTED]
    (tmp_path / "dev.txt").replace(tmp_path / "test.txt")
    dataset = Catalog().task(str(tmp_path))
    assert dataset.splits == ("train", "validation")
    assert read(dataset, warned=["stands in"]) == EXPECTED


def write_table(file, rows, printed=None):
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".jsonl":
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with file.open("w", newline="", encoding="utf-8") as opened:
            writer = csv.writer(opened, delimiter="\t" if file.suffix == ".tsv" else ";")
            writer.writerows([rows[0], *(map(printed, row.values()) for row in rows)])


def table_task(folder, suffix, printed=None, numbered=False, **columns):
    rows = [
        {"tokens": words, "pos_tags": [7] * len(words)}
        | {"ner_tags": list(map(TAGS.index, tags)) if numbered else tags}
        for words, tags in EXPECTED
    ]
    for split in ("train", "validation"):
        write_table(folder / f"{split}{suffix}", rows, printed)
    return Catalog(columns=Columns(**columns)).task(str(folder))


@pytest.mark.parametrize(
    ("suffix", "printed"),
    [
        (".jsonl", None),
        (".parquet", None),
        (".csv", json.dumps),
        (".csv", lambda cell: str(list(cell))),
        (".csv", lambda cell: np.array2string(np.array(cell), max_line_width=20)),
        (".tsv", lambda cell: " ".join(map(str, cell))),
    ],
)
@pytest.mark.parametrize("numbered", [False, True])
def test_tables_of_lists_read_as_conll_does(tmp_path, suffix, printed, numbered):
    names = "".join(f"\n          '{n}': {tag}" for n, tag in enumerate(TAGS))
    card = "dataset_info:\n  features:\n  - name: ner_tags\n    sequence:\n      class_label:"
    (tmp_path / "README.md").write_text(f"---\n{card}\n        names:{names}\n---\n" * numbered)
    dataset = table_task(tmp_path, suffix, printed, numbered)
    assert read(dataset) == EXPECTED
    assert not numbered or dataset.declaration.labels == TAGS


def test_numbers_without_names_are_refused_until_they_are_named(tmp_path):
    with pytest.raises(UserError, match=r"are numbers.*Columns\.names"):
        read(table_task(tmp_path, ".jsonl", numbered=True))
    assert read(table_task(tmp_path, ".jsonl", numbered=True, names=TAGS)) == EXPECTED


def test_rows_without_a_tag_for_each_word_are_counted(tmp_path):
    dataset = table_task(tmp_path, ".jsonl")
    rows = [{"tokens": ["a", "b"], "ner_tags": tags} for tags in (["O"], [-1, -1], ["O", "O"])]
    write_table(tmp_path / "validation.jsonl", rows)
    assert read(dataset, warned=["one tag for each word", "unlabelled"]) == [
        (("a", "b"), ("O", "O"))
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("{}.tsv", "text\tlabel\n" + "good\tpos\nbad\tneg\n\n" * 5),
        ("{}.tsv", "text\tlabel\n" + "a b\tO\nc d\tI\ne f\tO\n" * 5),
        ("{}.tsv", "text\tlabel\n" + "a\tB\nc\tI\ne\tO\n" * 5),
        ("{}.tsv", "text\tlabel\n" + "a good film\tpos\na bad film\tneg\n\n" * 5),
        ("{}.csv", "text,label\n" + "good film,pos\nbad film,neg\n\n" * 5),
        ("{}.txt", "the cook slept\nthe horse ran\n\n" * 5),
        ("{}.csv", "text,labels\n" + "he go,he goes\nit rain,it rains\n" * 5),
        ("{}.jsonl", '{"text": "a b", "tokens": ["a", "b"], "labels": "x"}\n' * 5),
        ("{}.txt", "It was late.\nThe cook slept on.\n\nNobody came.\n" * 5),
    ],
)
def test_other_tasks_and_text_are_not_taken_for_tagging(tmp_path, name, text):
    for split in ("train", "dev"):
        (tmp_path / name.format(split)).write_text(text)
    assert not TaggedFolder.is_at(epath.Path(tmp_path), Columns())


def test_a_tagger_takes_its_inputs_as_conll_or_as_lists(tmp_path):
    table_task(tmp_path, ".csv", lambda cell: str(list(cell)))
    write_table(tmp_path / "lists.jsonl", [{"tokens": w, "ner_tags": t} for w, t in EXPECTED])
    (tmp_path / "tagged.txt").write_text(FORMS["2003"])
    (tmp_path / "words.conll").write_text(conll("{word}"))
    (tmp_path / "lines.txt").write_text("I came\nAda left\n\nI saw\nBo won\n")
    reader = PromptReader(Columns(), Remembered(), tags=True)

    def inputs(name):
        return [prompt.texts for prompt in reader.of_file(epath.Path(tmp_path / name))]

    for name in ("train.csv", "lists.jsonl", "tagged.txt", "words.conll"):
        assert inputs(name) == [words for words, _ in EXPECTED], name
    assert inputs("lines.txt") == ["I came", "Ada left", "", "I saw", "Bo won"]


def test_a_checkpoints_columns_are_used_again(tmp_path):
    nested = conll("{n}\t{word}\tO\t{tag}").replace("Bo\tO", "Bo\tB-ORG")
    used = task(tmp_path, nested, label="4").declaration.columns
    remembered = Remembered({tmp_path.name: Columns(**used)})
    assert read(as_trained(Catalog().task(str(tmp_path)), remembered)) == EXPECTED


def test_uner_without_its_train_file_trains_on_dev_and_says_so(benchmarks, tmp_path):
    whole = BUILT_IN["uner_en"](str(benchmarks))
    (tmp_path / "uner").mkdir()
    for name in ("uner/en_ewt-ud-dev.iob2", "uner/en_ewt-ud-test.iob2"):
        (tmp_path / name).write_bytes((benchmarks / name).read_bytes())
    part = BUILT_IN["uner_en"](str(tmp_path))
    assert read(part, "train", ["stands in"]) == read(whole, "validation")
    assert read(part, "validation", ["stands in"]) == read(whole, "test")


@pytest.mark.parametrize(
    ("name", "folder", "split", "counts"),
    [
        ("wnut17", "wnut17", "train", (3394, 62730, 1975)),
        ("wnut17", "wnut17", "validation", (1009, 15733, 836)),
        ("wnut17", "wnut17", "test", (1287, 23394, 1079)),
        ("uner_en", "uner", "test", (2077, 25097, 1088)),
    ],
)
def test_published_files_have_their_papers_counts_by_name_and_by_path(
    real, name, folder, split, counts
):
    catalog = Catalog(str(real / "data"))
    found = read(catalog.task(name), split, ["stands in"] * (name == "uner_en"))
    tags = [tag for _, its in found for tag in its]
    assert (len(found), len(tags), sum(tag[0] == "B" for tag in tags)) == counts
    assert read(catalog.task(str(real / "data" / folder)), split) == found

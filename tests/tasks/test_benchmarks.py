"""Each benchmark against TensorFlow Datasets' reading of its files, and the t5 package's text."""

import csv
import functools
import gzip
import json
import pathlib
import shutil
import tarfile

import pytest
from etils import epath

from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.built_in import BUILT_IN
from isoflop.tasks.kinds import kind_named
from isoflop.tasks.seqio.tensorflow_imports import tf, tfds

GLUE = [name for name in BUILT_IN if name.startswith(("glue_", "super_glue_"))]
WMT = ["wmt_ende", "wmt_enfr", "wmt_enro"]
WITH_T5_TEXT = [*GLUE, *WMT, "squad_v1", "cnn_dailymail"]


@pytest.fixture(autouse=True)
def tfds_stays_local(monkeypatch, tmp_path):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))


def builder_of(name, tmp_path):
    name = name.replace("*.en", "20230601.en")
    return tfds.builder(name, data_dir=tmp_path / "unused")


def tfds_rows(builder, dataset, split, tmp_path):
    """What TFDS's own code, or plain Python where it wants downloads, makes of the files."""
    files, name = [pathlib.Path(file) for file in dataset.files(split)], builder.name
    if name.startswith("wmt"):
        from tensorflow_datasets.translate import wmt

        rows = wmt._parse_parallel_sentences(*map(str, files[:2]))
        return [row for _, row in rows if all(row.values())]
    file = files[0]
    if name == "race":
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path, filter="data")
        level = tmp_path / "RACE" / dataset.tfds_split(split) / builder.builder_config.name
        return [row for _, row in builder._generate_examples(epath.Path(level))]
    if file.suffix == ".gz":
        file = tmp_path / file.stem
        file.write_bytes(gzip.decompress(files[0].read_bytes()))
    if name == "squad":
        return [row for _, row in builder._generate_examples(file)]
    if name == "cnn_dailymail":
        extra = dict.fromkeys(builder.info.features, "")
        return [extra | json.loads(line) for line in file.read_text().splitlines()]
    if builder.builder_config.name == "mrpc":
        lines = file.read_text("utf-8-sig").splitlines()
        return [
            {"sentence1": row[3], "sentence2": row[4], "label": int(row[0]), "idx": number}
            for number, row in enumerate(
                csv.reader(lines[1:], delimiter="\t", quoting=csv.QUOTE_NONE)
            )
        ]
    return [row for _, row in builder._generate_examples(file, split)]


def t5_text(builder, rows):
    from t5.data import glue_utils, preprocessors

    name, features = builder.name, builder.info.features
    if name.startswith("wmt"):
        (other,) = features.keys() - {"en"}
        preprocess = functools.partial(
            preprocessors.translate, source_language="en", target_language=other
        )
    elif name == "cnn_dailymail":
        preprocess = functools.partial(
            preprocessors.summarize, article_key="article", summary_key="highlights"
        )
    elif name == "squad":
        preprocess = preprocessors.squad
    elif builder.builder_config.name == "wsc.fixed":
        preprocess = preprocessors.wsc_simple
    else:
        preprocess = glue_utils.get_glue_text_preprocessor(builder.builder_config)
    records = tf.data.Dataset.from_tensor_slices([features.serialize_example(row) for row in rows])
    made = preprocess(records.map(features.deserialize_example))
    made = made.map(lambda example: (example["inputs"], example["targets"])).batch(256)
    return [
        (a.decode(), b.decode())
        for both in made.as_numpy_iterator()
        for a, b in zip(*both, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in WITH_T5_TEXT if name != "glue_mnli"])
def test_the_text_equals_the_t5_packages_on_every_real_example(name, real, tmp_path):
    dataset = BUILT_IN[name](str(real / "data"))
    split = {"super_glue_record": "train", "cnn_dailymail": "test"}.get(name, "validation")
    builder = builder_of(dataset.tfds_names[0], tmp_path)
    expected = t5_text(builder, tfds_rows(builder, dataset, split, tmp_path))
    found = [
        kind_named(dataset.declaration.kind).text(dataset.declaration, one)
        for one in dataset.read(split, ReadWarnings())
    ]
    assert len(found) == len(expected) > 30
    assert [pair for pair in zip(found, expected, strict=True) if pair[0] != pair[1]] == []


def test_wscs_training_text_equals_the_t5_packages(real, tmp_path):
    dataset = BUILT_IN["super_glue_wsc"](str(real / "data"))
    builder = builder_of(dataset.tfds_names[0], tmp_path)
    rows = [row for row in tfds_rows(builder, dataset, "train", tmp_path) if row["label"] == "True"]
    taught = [
        example.written for example in dataset.read("train", ReadWarnings()) if example.teaches_text
    ]
    # The t5 package retypes one passage, without its last space. No tokeniser sees that space.
    assert [(a.rstrip(), b) for a, b in taught] == [
        (a.rstrip(), b) for a, b in t5_text(builder, rows)
    ]


def prepare(builder, splits, tmp_path):
    config = builder.builder_config
    tfds.dataset_builders.store_as_tfds_dataset(
        builder.name, builder.version, builder.info.features,
        {split: list(enumerate(rows)) for split, rows in splits.items()},
        config=config and config.name, data_dir=tmp_path / "tfds",
    )  # fmt: skip


@pytest.mark.parametrize("name", [*WITH_T5_TEXT, "squad_v2", "race"])
def test_a_prepared_tfds_folder_gives_the_same_examples(name, benchmarks, tmp_path):
    from_files, from_tfds = BUILT_IN[name](str(benchmarks)), BUILT_IN[name](None)
    with pytest.raises(UserError, match=f"DATA_DIR.* {from_tfds.tfds_names[0]}.* with TFDS"):
        from_tfds.files("validation")
    for tfds_name in from_tfds.tfds_names:
        builder = builder_of(tfds_name, tmp_path)
        rows = tfds_rows(builder, from_files, "validation", tmp_path)
        prepare(builder, {from_files.tfds_split("validation"): rows}, tmp_path)
    expected, found = (
        list(one.read("validation", ReadWarnings())) for one in (from_files, from_tfds)
    )
    in_order = list if name in GLUE else functools.partial(sorted, key=repr)
    assert in_order(found) == in_order(expected)


@pytest.mark.parametrize("name", ["c4", "wikipedia"])
def test_the_corpora_are_read_from_tfds(name, benchmarks, tmp_path):
    texts = [
        example.texts[0]
        for example in BUILT_IN["wikipedia"](str(benchmarks)).read("train", ReadWarnings())
    ]
    dataset = BUILT_IN[name](str(tmp_path))
    builder = builder_of(dataset.tfds_names[0], tmp_path)
    blank = dict.fromkeys(builder.info.features, "")
    prepare(builder, {"train": [blank | {"text": text} for text in texts]}, tmp_path)
    assert sorted(example.texts[0] for example in dataset.read("train", ReadWarnings())) == sorted(
        texts
    )


def test_parallel_files_of_unequal_length_are_refused(benchmarks, tmp_path):
    wmt = shutil.copytree(benchmarks / "wmt", tmp_path / "wmt")
    lines = gzip.decompress((wmt / "train.en-de.de.gz").read_bytes())
    (wmt / "train.en-de.de.gz").write_bytes(gzip.compress(lines.replace(b" ", b"\r", 1) + b"\n\n"))
    assert len(list(BUILT_IN["wmt_ende"](str(tmp_path)).read("train", ReadWarnings()))) == 24
    (wmt / "train.en-de.de.gz").write_bytes(gzip.compress(lines + b"more"))
    with pytest.raises(UserError, match=r"has 24 lines and .*de.gz has 25"):
        list(BUILT_IN["wmt_ende"](str(tmp_path)).read("train", ReadWarnings()))

"""Users' seqio Tasks and vocabularies, held against seqio itself."""

import itertools
import json
import sys

import numpy as np
import pytest
from etils import epath
from sentencepiece.sentencepiece_model_pb2 import NormalizerSpec

from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.tasks.built_in import BUILT_IN
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.sources import open_store
from isoflop.tasks.text_corpus import Corpus
from tests import made_up

TEXTS = [
    "the <extra_id_0> salted <extra_id_99>", "<extra_id_1>ly, a fi<extra_id_2> <extra_id_100>",
    "the cook", "a </s> <extra_id_3> <extra_id_4>.",
]  # fmt: skip


@pytest.fixture
def seqio(monkeypatch):
    from isoflop.tasks.seqio.tensorflow_imports import seqio

    for registry in (seqio.TaskRegistry, seqio.MixtureRegistry):
        monkeypatch.setattr(registry, "_REGISTRY", {})
    monkeypatch.setattr(seqio.utils, "_GLOBAL_CACHE_DIRECTORIES", [])
    monkeypatch.setattr(seqio.utils, "_TFDS_DATA_DIR_OVERRIDE", None)
    return seqio


@pytest.fixture
def tf(seqio):
    return sys.modules["tensorflow"]


@pytest.fixture
def plain_model(vocabulary, tmp_path):
    (tmp_path / "plain.model").write_bytes(vocabulary.model)
    return str(tmp_path / "plain.model")


@pytest.fixture
def model_with_sentinels(vocabulary, tmp_path):
    (tmp_path / "100extra.model").write_bytes(made_up.with_sentinels(vocabulary.model))
    return str(tmp_path / "100extra.model")


@pytest.fixture
def add(seqio, tf, plain_model):
    def add(name, columns, *steps, own=None):
        own = own or seqio.SentencePieceVocabulary(plain_model, extra_ids=100)
        source = seqio.FunctionDataSource(
            lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(columns), ["train"]
        )
        features = {key: seqio.Feature(own) for key in columns}
        return seqio.TaskRegistry.add(
            name, source, features, [seqio.preprocessors.tokenize, *steps]
        )

    return add


def seqios(task, key):
    return [e[key].tolist() for e in task.get_dataset(None, shuffle=False).as_numpy_iterator()]


def stored(catalog, name, vocabulary, field):
    store = open_store(catalog.task(name), "train", vocabulary)
    return [tokens.tolist() for tokens in store[field]]


def test_a_model_that_holds_its_sentinels_has_seqios_ids(seqio, model_with_sentinels, tmp_path):
    theirs = seqio.SentencePieceVocabulary(model_with_sentinels)
    ours = Vocabulary.load(model_with_sentinels)
    assert (ours.ids.size, ours.ids.first_sentinel) == (theirs.vocab_size, theirs.vocab_size - 1)
    assert ours.encode_with_sentinels(TEXTS) == [theirs.encode(text) for text in TEXTS]
    (tmp_path / "text.txt").write_text(TEXTS[0])
    (tokens,) = open_store(Corpus([str(tmp_path / "text.txt")]), "train", ours)["tokens"]
    assert tokens.max() < ours.ids.ordinary[1]


def test_a_run_that_stored_such_a_model_keeps_its_layout(
    add, seqio, model_with_sentinels, tmp_path
):
    own = seqio.SentencePieceVocabulary(model_with_sentinels)
    Vocabulary(own.sp_model).save(epath.Path(tmp_path))
    kept = Vocabulary.load(tmp_path)
    assert kept.ids.first_sentinel == own.vocab_size + 99
    task = add("mine", {"inputs": TEXTS, "targets": TEXTS}, own=own)
    for stream in (False, True):
        assert stored(Catalog(stream=stream), "mine", kept, "inputs") == seqios(task, "inputs")


@pytest.mark.parametrize("kind", ["extra_ids", "held", "none", "ascending", "normaliser"])
def test_a_tasks_ids_are_seqios(add, seqio, vocabulary, plain_model, model_with_sentinels, kind):
    spaced = NormalizerSpec(add_dummy_prefix=False)
    own = seqio.SentencePieceVocabulary(
        model_with_sentinels if kind == "held" else plain_model,
        extra_ids=100 * (kind in ("extra_ids", "ascending")),
        reverse_extra_ids=kind != "ascending",
        normalizer_spec_overrides=spaced if kind == "normaliser" else None,
    )
    task = add("mine", {"inputs": TEXTS, "targets": TEXTS[::-1]}, own=own)
    assert Catalog().task("mine").streams == (kind in ("ascending", "normaliser"))
    for key in ("inputs", "targets"):
        assert stored(Catalog(), "mine", vocabulary, key) == seqios(task, key)


def test_so_are_those_of_a_head_and_of_a_task_with_only_targets(add, vocabulary):
    labelled = add("labelled", {"inputs": TEXTS, "targets": ["a", "b"] * 2})
    assert stored(Catalog(), "labelled", vocabulary, "first") == seqios(labelled, "inputs")
    text = add("text", {"targets": TEXTS})
    assert stored(Catalog(), "text", vocabulary, "tokens") == seqios(text, "targets")


def test_tokens_that_part_from_their_text_late_are_not_replaced(add, seqio, vocabulary):
    @seqio.map_over_dataset
    def cut(example):
        return example | {"targets": example["targets"][:8]}

    add("mine", {"targets": ["the cook"] * 120 + ["the cook " * 9]}, cut)
    with pytest.raises(UserError, match=r"example 121 .* STREAM = True"):
        stored(Catalog(), "mine", vocabulary, "tokens")


def write_cache(seqio, tf, folder, example):
    """The files that seqio_cache_tasks writes, for one example."""
    folder.mkdir(parents=True)
    with tf.io.TFRecordWriter(str(folder / "train.tfrecord-00000-of-00001")) as writer:
        writer.write(seqio.utils.dict_to_tfexample(example).SerializeToString())
    features = {
        "targets": {"dtype": "int32", "shape": [None]},
        "targets_pretokenized": {"dtype": "string", "shape": []},
    }
    info = {"features": features, "num_shards": 1, "seqio_version": seqio.__version__}
    (folder / "info.train.json").write_text(json.dumps(info))
    (folder / "stats.train.json").write_text('{"examples": 1}')
    (folder / "COMPLETED").touch()


@pytest.mark.parametrize("required", [True, False])
def test_a_cached_task_is_read_from_its_cache(add, seqio, tf, vocabulary, tmp_path, required):
    from isoflop.tasks.seqio.stream import SeqioStream

    add("mine", {"targets": ["the cook"]}, seqio.CacheDatasetPlaceholder(required))
    fresh, cached = vocabulary.encode(["the cook", "a film"])
    with pytest.raises(UserError, match="--seqio_additional_cache_dirs"):
        Catalog(use_cached=None if required else True).task("mine")
    example = {"targets": cached, "targets_pretokenized": "a film"}
    write_cache(seqio, tf, tmp_path / "cache/mine", example)
    folders = (str(tmp_path / "cache"),)
    assert stored(Catalog(cache_dirs=folders), "mine", vocabulary, "tokens") == [cached]
    stream = SeqioStream("mine", {"inputs": 8, "targets": 8}, packed=False, cached=True)
    batch = next(stream.batches(1, 0, 0, epath.Path(tmp_path), 10))
    assert batch["targets"][0, : len(cached)].tolist() == cached

    uncached = Catalog(cache_dirs=folders, use_cached=False)
    if required:
        with pytest.raises(UserError, match="USE_CACHED_TASKS = True"):
            uncached.task("mine")
    else:
        assert stored(uncached, "mine", vocabulary, "tokens") == [fresh]


def test_t5xs_flags_reach_seqio(isoflop, seqio):
    isoflop("tasks", "--tfds_data_dir", "my tfds", "--seqio_additional_cache_dirs=a,2024")
    assert seqio.utils.LazyTfdsLoader("unread:1.0.0", "other").data_dir == "my tfds"
    assert seqio.utils.get_global_cache_dirs() == ["a", "2024"]


def test_tfds_data_dir_is_searched_for_built_in_tasks(tmp_path):
    info = tmp_path / "glue/sst2/2.0.0/dataset_info.json"
    info.parent.mkdir(parents=True)
    info.touch()
    (found,) = Catalog(tfds_data_dir=str(tmp_path)).task("glue_sst2").files("train")
    assert str(found) == str(info)


def test_a_built_in_name_in_the_users_registry_is_refused(add, seqio, benchmarks, vocabulary):
    from isoflop.tasks import seqio_bridge

    add("glue_rte", {"targets": TEXTS})
    seqio.MixtureRegistry.add("super_glue", [("glue_rte", 1)])
    for name in ("glue_rte", "glue", "super_glue"):
        with pytest.raises(UserError, match="Rename yours"):
            Catalog().members((name,))
    seqio_bridge.add_task(BUILT_IN["glue_rte"](str(benchmarks)), vocabulary)
    assert isinstance(Catalog().task("glue_rte"), BUILT_IN["glue_rte"])


def test_a_stream_whose_source_takes_no_seed_repeats_and_resumes(add, seqio, tf, tmp_path):
    from isoflop.tasks.seqio.stream import SeqioStream

    @seqio.map_over_dataset(num_seeds=1)
    def noisy(example, seed):
        return {"targets": tf.random.stateless_uniform([4], seed, 6, 300, tf.int32)}

    add("mine", {"targets": TEXTS}, noisy)
    assert len({Catalog().task("mine").source_fingerprint("train") for _ in range(2)}) == 1

    def batches(seed, start):
        stream = SeqioStream("mine", {"inputs": 4, "targets": 4}, packed=False)
        made = stream.batches(2, seed, start, epath.Path(tmp_path), 10)
        return [batch["targets"] for batch in itertools.islice(made, 3 - start)]

    whole = batches(0, 0)
    np.testing.assert_equal(batches(0, 2), whole[2:])
    assert not np.array_equal(batches(1, 0), whole)


def test_a_stream_that_no_seed_controls_is_still_the_same_run(add, seqio, tf, capsys):
    @seqio.map_over_dataset
    def noisy(example):
        return {"targets": tf.random.uniform([4], 6, 300, tf.int32)}

    add("mine", {"targets": TEXTS}, noisy)
    assert len({Catalog().task("mine").source_fingerprint("train") for _ in range(2)}) == 1
    assert "no seed controls" in " ".join(capsys.readouterr().err.split())

"""VOCABULARY as a Hugging Face tokeniser, against the `tokenizers` library itself."""

import codecs
import itertools
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from isoflop.data.rows.annotated_windows import AnnotatedWindows
from isoflop.data.rows.boundaries import Boundaries
from isoflop.data.store import TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.training.checkpointing.checkpoints import Checkpoint
from tests import tiny
from tests.made_up.tokenizer_folders import TEXTS, trained, write_json, write_older_files

SPECIAL = {"wordpiece": ["[UNK]", "[SEP]"], "byte_bpe": [], "unigram": ["<unk>", "</s>"]}
ROLES = ("pad", "unk", "cls", "sep", "mask")


def saved(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def ids_by(tokenizer, texts):
    return [one.ids for one in tokenizer.encode_batch(texts, add_special_tokens=False)]


@pytest.fixture(scope="module", params=SPECIAL)
def theirs(request):
    """With added tokens, and without a decoder, which users often leave out."""
    tokenizer = trained(request.param, SPECIAL[request.param], decodes=False)
    tokenizer.add_tokens(["quokka", "f{"])
    return tokenizer


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for Hugging Face: `folder` is its "owner/tiny", and `asked` has each request."""

    def download(name, *, allow_patterns, **_):
        download.asked.append(allow_patterns)
        if name not in ("tiny", "owner/tiny") or not download.folder.exists():
            raise OSError("no such repository")
        return download.folder

    download.asked, download.folder = [], tmp_path / "hub"
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setenv("ISOFLOP_CACHE_DIR", str(tmp_path / "cache"))
    return download


def test_ids_are_the_tokenisers_own_and_what_it_lacks_comes_after_them(theirs, tmp_path):
    file, size = saved(theirs, tmp_path), theirs.get_vocab_size()
    ours = Vocabulary.load(file)
    assert ours.encode(TEXTS) == ids_by(theirs, TEXTS)
    assert size - 2 in ours.encode(["a quokka"])[0]
    assert Vocabulary.load(tmp_path).model == ours.model
    other = "gpt2" if isinstance(theirs.model, models.WordPiece) else "bert"
    write_json(tmp_path / "config.json", {"model_type": other})
    assert Vocabulary.load(tmp_path).model == ours.model
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert Vocabulary.load(file).model == ours.model

    ids = ours.ids
    sentinels = set(range(ids.first_sentinel - 99, ids.first_sentinel + 1))
    special = {getattr(ids, role) for role in ROLES} | sentinels
    assert (len(special), ids.num_sentinels) == (105, 100)
    assert set(range(size, ids.size)) == {token for token in special | {ids.eos} if token >= size}
    assert special.isdisjoint(range(*ids.ordinary))
    names = " ".join(ours.pieces.special_names.values())
    assert special.isdisjoint(set(ours.encode([names])[0]) - {ids.unk})
    assert ours.encode_with_special("[MASK] <extra_id_1>") == [ids.mask, ids.first_sentinel - 1]


def test_words_start_where_the_tokeniser_says(theirs, tmp_path):
    ours, text = (
        Vocabulary.load(saved(theirs, tmp_path)),
        "the coolest rivers followed warmer cooks",
    )
    encoded = theirs.encode(text)
    assert len(encoded.ids) > len(text.split())
    starts = [a != b for a, b in itertools.pairwise(encoded.word_ids)]
    assert Boundaries(ours).word_starts(np.array(encoded.ids))[1:].tolist() == starts
    by_word = itertools.groupby(zip(encoded.word_ids, encoded.ids, strict=True), lambda p: p[0])
    assert ours.encode_words(text.split())[1:] == [[t for _, t in ids] for _, ids in by_word][1:]
    assert ours.decode(encoded.ids) == text


def test_a_word_gets_one_space_from_a_tokeniser_that_adds_its_own(tmp_path):
    """As Llama's does. This one also has no decoder, so nothing shows where a word starts."""
    pieces = {"▁": 0, "a": 1, "b": 2, "▁a": 3}
    tokenizer = Tokenizer(models.BPE(pieces, [("▁", "a")], dropout=0.9))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    ours = Vocabulary.load(saved(tokenizer, tmp_path))
    assert ours.encode_words(["ab", "b"] * 9) == [[3, 2], [0, 2]] * 9
    with pytest.raises(UserError, match="where a word starts"):
        AnnotatedWindows(None, ours, ["word_starts"], True)


@pytest.mark.parametrize("numbers", [range(100), range(100)[::-1], range(5)[::-1]])
def test_sentinels_of_its_own_serve_only_if_a_hundred_count_down(tmp_path, numbers):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "[UNK]": 1}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([f"<extra_id_{n}>" for n in numbers])
    ids = Vocabulary.load(saved(tokenizer, tmp_path)).ids
    assert ids.num_sentinels == 100
    assert ids.first_sentinel == (101 if numbers[0] == 99 else ids.size - 1)


def test_a_models_added_tokens_keep_their_ids_and_nothing_passes_its_rows(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na\nham\n##ster\n")
    write_json(tmp_path / "added_tokens.json", {"vole": 8, "hamster": 7})
    ours = Vocabulary.load(tmp_path, rows=9)
    assert ours.encode(["A Hamster, a vole"]) == [[4, 7, 1, 4, 8]]
    assert (ours.ids.size, ours.ids.mask) == (9, None)
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": False})
    assert Vocabulary.load(tmp_path, rows=9).encode(["A ham"]) == [[1, 5]]
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    with pytest.raises(UserError, match="which BertJapaneseTokenizer needs"):
        Vocabulary.load(tmp_path)


def test_a_name_is_fetched_once_and_a_mistyped_path_never(hub, tmp_path):
    file = saved(trained("byte_bpe"), hub.folder)
    shutil.copytree(hub.folder, "mine/words")
    for typo in (
        "mine/wrods",
        "mien/words",
        "Mine",
        "tokenizer.json",
        "./tiny",
        "a/b/c",
        "x.model",
    ):
        with pytest.raises(UserError, match=f"There is no vocabulary at {typo}"):
            Vocabulary.load(typo)
    assert not hub.asked
    with pytest.raises(UserError, match="huge is no file or folder here, and Hugging Face did not"):
        Vocabulary.load("huge")

    expected = Vocabulary.load(file).model
    assert Vocabulary.load("tiny").model == Vocabulary.load("owner/tiny").model == expected
    assert not any("safetensors" in name for names in hub.asked for name in names)
    shutil.rmtree(hub.folder)
    assert Vocabulary.load("tiny").model == expected


def test_a_model_is_refused_by_its_config_before_its_weights_are_fetched(isoflop, hub):
    hub.folder.mkdir()
    write_json(hub.folder / "config.json", {"model_type": "mamba"})
    assert "tiny: model_type is 'mamba'" in isoflop("import", "tiny", "--output=x", status=2).err
    assert hub.asked == [["config.json"]]


def test_prepare_stores_the_tokenisers_ids(isoflop, tmp_path):
    theirs = trained("byte_bpe")
    (tmp_path / "train.jsonl").write_text(
        "".join(json.dumps({"text": t}) + "\n" for t in TEXTS[:1])
    )
    flags = f"--gin.VOCABULARY={saved(theirs, tmp_path / 'words')}", f"--output={tmp_path}/store"
    isoflop("prepare", tmp_path / "train.jsonl", *flags)
    stored = TokenStore(tmp_path / "store/train")["tokens"]
    assert [tokens.tolist() for tokens in stored] == ids_by(theirs, TEXTS[:1])


@pytest.mark.slow
def test_a_run_resumes_without_the_hub_or_the_cache_and_exports(isoflop, corpus, hub, tmp_path):
    write_older_files(hub.folder, "gpt2")
    flags = [*tiny.pretrain_flags(corpus, "run", "span_corruption", 2), "--gin.VOCABULARY=tiny"]
    isoflop(*flags)
    ours = Checkpoint.find("run").vocabulary
    tiny.remove(hub.folder, tmp_path / "cache/tokenizers")
    assert "the vocabulary that it began with" in isoflop(*flags).err

    isoflop("export", "run", "--output=exported")
    exported = Tokenizer.from_file("exported/tokenizer.json")
    assert exported.encode(TEXTS[1]).ids == [*ours.encode(TEXTS)[1], ours.ids.eos]
    assert exported.token_to_id("<extra_id_0>") == ours.ids.first_sentinel
    assert Vocabulary.load("exported").model == ours.model
    exported.add_tokens(["quokka"])
    exported.save("exported/tokenizer.json")
    assert Vocabulary.load("exported").encode(["quokka"]) == [[ours.ids.size]]
    assert "with id 0" in isoflop("export", "run", "--format=t5x", "--output=t5x", status=2).err

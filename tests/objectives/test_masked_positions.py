"""Where noise falls: at any place in a row, and on any token of any script."""

import json
import random

import jax
import numpy as np
import pytest

from isoflop.data.rows.boundaries import Boundaries
from isoflop.data.tokenizers.vocabulary_training import VocabularyRecipe, train_vocabulary
from isoflop.objectives import WholeWords
from tests import tiny
from tests.config.test_packaged_gin import pretraining

WORDS = {
    "chinese": "我们 今天 学习 新的 语言 模型 河边 城市 音乐".split(),
    "japanese": "わたしは きょう ラーメンを 食べました 東京で ゆっくり".split(),
    "thai": "วันนี้ ฉัน กิน ข้าว ที่ บ้าน น้ำ".split(),
    "mixed": "我们 用GPU 训练 BERT 模型 2024年 学习 , the cook ".split(" "),
}


def chosen(pattern, density, word_starts, draws):
    text = np.ones(len(word_starts), bool)
    one = jax.vmap(lambda key, starts: pattern.choose(key, text, starts, density), (0, None))
    return np.asarray(jax.jit(one)(tiny.keys(draws), word_starts))


@pytest.fixture(scope="module")
def in_bytes():
    return train_vocabulary([], VocabularyRecipe(kind="bytes"))


@pytest.mark.parametrize("name", ["span_corruption", "ul2", "spans_then_prefix_lm"])
def test_spans_fall_anywhere_in_a_short_row(name):
    objective = pretraining("models/tiny.gin", f"objectives/{name}.gin").objective
    first = getattr(objective, "objectives", [objective])[0]
    shares = chosen(first.pattern, first.noise_density, np.ones(34, bool), 2000).mean(axis=0)
    assert shares.mean() == pytest.approx(5 / 34)
    # Fewer spans cover a row's two ends than its middle, and neither end is favoured.
    assert 0.04 < shares.min() < shares.max() < 0.2
    assert shares[:17].sum() == pytest.approx(shares[17:].sum(), rel=0.1)


def test_t5s_recipe_keeps_t5s_rules():
    job = pretraining("recipes/t5_small.gin")
    assert chosen(job.objective.pattern, 0.15, np.ones(34, bool), 50)[:, -1].all()
    assert not job.separate_documents


@pytest.mark.parametrize("longest", [1, 3])
def test_whole_words_reach_their_share_and_every_token_without_spaces(in_bytes, longest):
    chance, pattern = random.Random(0), WholeWords(longest)
    texts = ["".join(chance.choices(words, k=80)) for words in WORDS.values()]
    rows = np.array([tokens[:126] for tokens in in_bytes.encode(texts)])
    one = jax.vmap(lambda k, starts: pattern.choose(k, np.ones(126, bool), starts, 0.15), (0, None))
    masks_of = jax.jit(one)
    for starts in Boundaries(in_bytes).word_starts(rows):
        masks = np.asarray(masks_of(tiny.keys(300), starts))
        assert 0.135 < masks.mean() < 0.152
        assert masks.any(axis=0).all()
        assert not (np.diff(masks, axis=1) & ~starts[1:]).any()  # No word is split.


@pytest.mark.parametrize(
    "words",
    [
        ["用", "GPU", "训", "练", "。", " Fast", " cars"],
        ["ที่", "บ้", "า", "น"],  # A mark stays with its letter.
        ["हिन्दी", " भाषा"],
        ["한국어", " 말", " naïve"],
    ],
)
def test_a_word_is_never_part_of_a_character(in_bytes, words):
    (tokens,) = map(np.array, in_bytes.encode(["".join(words)]))
    parts = np.split(tokens, np.flatnonzero(Boundaries(in_bytes).word_starts(tokens)))
    assert [text for p in parts if (text := in_bytes.decode(p).strip())] == [
        word.strip() for word in words
    ]


def test_trained_pieces_without_spaces_are_words_and_end_sentences():
    chance = random.Random(0)
    sentences = ["".join(chance.choices(WORDS["chinese"], k=6)) + "。" for _ in range(300)]
    vocabulary = train_vocabulary([(sentences, 1)], VocabularyRecipe(size=400))
    (tokens,) = map(np.array, vocabulary.encode(["".join(sentences[:5])]))
    boundaries = Boundaries(vocabulary)
    assert boundaries.word_starts(tokens).all()
    parts = np.split(tokens, boundaries.sentence_starts(tokens))
    assert list(map(vocabulary.decode, parts)) == sentences[:5]
    assert Boundaries(vocabulary, every_script=False).word_starts(tokens).sum() <= 6


@pytest.mark.slow
def test_a_released_run_with_some_spans_anywhere_goes_on_as_it_was(isoflop, corpus, tmp_path):
    """Its record lacks `auto_dtype`. Then, as now, it could ask for spans anywhere."""
    flags = tiny.pretrain_flags(corpus, tmp_path, "span_corruption", steps=1)
    isoflop(*flags, "--gin.Spans.anywhere=True")
    record = json.loads((tmp_path / "run.json").read_text())
    del record["auto_dtype"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "Found the checkpoint" in isoflop(*flags, "--gin.Spans.anywhere=True").err

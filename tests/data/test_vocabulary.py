import io

import hypothesis
import pytest
import sentencepiece
from hypothesis import strategies as st

from isoflop.data.token_ids import TokenIds
from isoflop.data.tokenizers.vocabulary_training import (
    VocabularyRecipe,
    train_vocabulary,
    weighted_sample,
)
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from tests import made_up


def trained(documents, size, **recipe):
    return train_vocabulary([(documents, 1)], VocabularyRecipe(size, **recipe))


def test_a_trained_vocabulary_has_the_layout_that_flop_counts_assume(vocabulary):
    assert vocabulary.ids == TokenIds.of_size(made_up.VOCABULARY_SIZE)


def test_t5s_size_puts_the_first_sentinel_at_32099():
    assert TokenIds.of_size(32_100).first_sentinel == 32_099


def test_unseen_characters_survive_as_bytes(vocabulary):
    text = "{ <ő> } 日本"
    (ids,) = vocabulary.encode([text])
    assert vocabulary.ids.unk not in ids
    assert vocabulary.decode(ids) == text


def test_the_names_of_special_tokens_stay_text(vocabulary):
    text = "a [MASK] <extra_id_0> [SEP] </s> <pad>"
    (ids,) = vocabulary.encode([text])
    assert all(token in range(*vocabulary.ids.ordinary) for token in ids)
    assert vocabulary.decode(ids) == text


def test_sentinels_count_down_from_the_top(vocabulary):
    top = vocabulary.ids.size - 1
    assert [vocabulary.piece(top), vocabulary.piece(top - 99)] == [
        " <extra_id_0>",
        " <extra_id_99>",
    ]


def test_a_book_on_one_line_is_trained_on():
    book = " ".join(made_up.documents(300))
    assert len(book) > 10 * 4192
    assert len(trained([book], made_up.VOCABULARY_SIZE).encode(["the"])[0]) == 1


def test_training_does_not_depend_on_the_order_of_documents():
    documents = made_up.documents(300)
    first, second = (trained(d, made_up.VOCABULARY_SIZE) for d in (documents, documents[::-1]))
    assert first.model == second.model


def test_a_small_corpus_is_told_a_size_that_works():
    documents = made_up.documents(100)
    with pytest.raises(UserError, match="too small for a vocabulary of 5000") as raised:
        trained(documents, 5000)
    offered = int(str(raised.value).split("VOCABULARY_SIZE to ")[1].split()[0])
    assert trained(documents, offered).ids.size == offered


@pytest.mark.parametrize(
    ("size", "cause"), [(300, "alone take 362"), (365, "different characters")]
)
def test_a_size_with_no_room_is_refused(size, cause):
    with pytest.raises(UserError, match=cause):
        trained(made_up.documents(100), size)


def test_bpe_pieces_are_merges_of_earlier_ones():
    vocabulary = trained(made_up.documents(300), 500, kind="bpe")
    assert vocabulary.ids == TokenIds.of_size(500)
    pieces = [vocabulary.piece(token) for token in range(262, 400)]
    for number, piece in enumerate(pieces):
        known = {*pieces[:number], *piece}
        splits = [{piece[:n], piece[n:]} for n in range(1, len(piece))]
        assert not splits or any(halves <= known for halves in splits), piece


def test_without_byte_fallback_a_new_character_is_unknown():
    vocabulary = trained(made_up.documents(300), 180, byte_fallback=False)
    assert vocabulary.ids.unk in vocabulary.encode(["日"])[0]


@hypothesis.given(st.text())
def test_the_byte_vocabulary_is_utf_8(text):
    vocabulary = trained([], 0, kind="bytes")
    assert vocabulary.ids == TokenIds.of_size(362)
    assert vocabulary.encode([text]) == [[6 + byte for byte in text.encode()]]
    assert vocabulary.decode(vocabulary.encode([text])[0]) == text


@pytest.mark.parametrize(("smallest", "expected"), [(5000, 1000), (50, 500)])
def test_a_sample_keeps_t5s_ratio_of_sources(smallest, expected):
    counts = {"en": 2000, "de": 9000, "fr": 1000, "ro": smallest}
    sources = [
        ([f"{code}{n:08d}" for n in range(count)], 10 if code == "en" else 1)
        for code, count in counts.items()
    ]
    sample = weighted_sample(sources, characters=13_000)
    characters = [sum(len(p) for p in sample if p.startswith(code)) for code in counts]
    assert characters == [10 * expected, expected, expected, expected]


def test_a_foreign_model_is_given_the_special_tokens_it_lacks():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(made_up.documents(200)),
        model_writer=model,
        vocab_size=60,
        minloglevel=2,
    )
    ids = Vocabulary(model.getvalue()).ids
    assert (ids.unk, ids.eos, ids.ordinary, ids.first_sentinel) == (0, 2, (3, 60), 159)
    assert (ids.pad, ids.cls, ids.sep, ids.mask, ids.size) == (160, 161, 162, 163, 164)


@pytest.mark.parametrize("content", [b"", b"the\nof\n"])
def test_a_file_that_is_no_model_is_named(tmp_path, content):
    (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(UserError, match=r"words\.txt is not a SentencePiece model"):
        Vocabulary.load(tmp_path / "words.txt")

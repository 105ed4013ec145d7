"""Tags, their alignment, and the way from plain text to words and back."""

import hypothesis
import pytest
from etils import epath
from hypothesis import strategies as st

from isoflop.contrib.gec.annotated import read_annotated
from isoflop.contrib.gec.edits import plain_text
from isoflop.contrib.gec.edits.alignment import changes_between, tags_between
from isoflop.contrib.gec.edits.tag_vocabulary import commonest_tags, coverage
from isoflop.contrib.gec.edits.tags import KEEP, apply_tags
from isoflop.contrib.gec.lines import corrected_lines
from isoflop.data.readers.text_files import ReadWarnings

WORDS = (
    "a A the go goes went year years old ten-year-old ten-years ten in to into - . $KEEP ő".split()
)


def passes(source, target):
    """The sentence after each pass of gold tags."""
    versions = [list(source)]
    while versions[-1] != list(target):
        versions.append(apply_tags(versions[-1], tags_between(versions[-1], target)))
        assert len(versions) <= len(source) + len(target) + 2, versions
    return [" ".join(words) for words in versions[1:]]


def test_the_papers_example_gets_the_papers_tags_and_is_corrected_by_iteration():
    source = "A ten years old boy go school".split()
    target = "A ten-year-old boy goes to school .".split()
    assert changes_between(source, target)[1:] == [
        [], ["$MERGE_HYPHEN"], ["$NOUN_NUMBER_SINGULAR", "$MERGE_HYPHEN"], [], [],
        ["$VERB_FORM_VB_VBZ", "$APPEND_to"], ["$APPEND_."],
    ]  # fmt: skip
    assert tags_between(source, target)[1:] == [
        KEEP, "$MERGE_HYPHEN", "$NOUN_NUMBER_SINGULAR", KEEP, KEEP, "$VERB_FORM_VB_VBZ",
        "$APPEND_.",
    ]  # fmt: skip
    assert passes(source, target) == ["A ten-year old boy goes school .", " ".join(target)]


@pytest.mark.parametrize(
    ("source", "target", "tags"),
    [
        ("internet", "Internet", "$KEEP $CASE_CAPITAL"),
        ("The usa", "the USA", "$KEEP $CASE_LOWER $CASE_UPPER"),
        ("iphone cds", "iPhone CDs", "$KEEP $CASE_CAPITAL_1 $CASE_UPPER_-1"),
        ("in to", "into", "$KEEP $MERGE_SPACE $KEEP"),
        ("out-of-date", "out of date", "$KEEP $SPLIT_HYPHEN"),
        ("Child feet", "Children foot", "$KEEP $NOUN_NUMBER_PLURAL $NOUN_NUMBER_SINGULAR"),
        ("went eating", "gone ate", "$KEEP $VERB_FORM_VBD_VBN $VERB_FORM_VBG_VBD"),
        ("cat sat", "The cat", "$APPEND_The $KEEP $DELETE"),
        # A g-transformation is no distance, so "went" pairs with "go" and not with "goo".
        ("go", "goo went", "$APPEND_goo $VERB_FORM_VB_VBD"),
        ("big recieve", "receive", "$KEEP $DELETE $REPLACE_receive"),
    ],
)
def test_each_kind_of_tag(source, target, tags):
    assert tags_between(source.split(), target.split()) == tags.split()
    assert apply_tags(source.split(), tags.split()) == target.split()


def test_a_tag_that_does_not_fit_changes_nothing():
    tags = ["$DELETE", "$VERB_FORM_VB_VBZ", "$UNKNOWN", "$SPLIT_HYPHEN", "$MERGE_SPACE"]
    assert apply_tags(["of", "a", "-", "cat"], tags) == ["of", "a", "-", "cat"]
    assert apply_tags(["a", "b", "c"], [KEEP, "$MERGE_SPACE", "$DELETE", KEEP]) == ["a", "c"]


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.lists(st.sampled_from(WORDS), max_size=12), st.data())
def test_gold_tags_undo_random_edits(target, data):
    source = list(target)
    for _ in range(data.draw(st.integers(0, 8))):
        at, size = data.draw(st.integers(0, len(source))), data.draw(st.integers(0, 2))
        source[at : at + size] = data.draw(st.lists(st.sampled_from(WORDS), max_size=2))
    assert [" ".join(source), *passes(source, target)][-1] == " ".join(target)


def test_repeated_words_do_not_lead_in_circles():
    assert passes("A A A".split(), "A a A A".split()) == ["A a A A"]


def test_two_long_sentences_with_nothing_in_common_are_aligned():
    source, target = [f"a{n}" for n in range(150)], [f"b{n}" for n in range(150)]
    assert passes(source, target) == [" ".join(target)]


@pytest.mark.parametrize(
    ("name", "count"),
    [("conll14/conll14-test.m2", 1312), ("jfleg/dev.src", 754), ("jfleg/test.src", 747)],
)
def test_gold_tags_rebuild_every_real_correction(real, name, count):
    sentences = list(read_annotated(epath.Path(real / "data/gec" / name), ReadWarnings()))
    assert len(sentences) == count
    for sentence in sentences:
        for target in set(sentence.references) - {sentence.source}:
            assert passes(sentence.source, target)[-1] == " ".join(target)


def test_each_source_has_the_same_say_in_the_tags():
    large, small = {"$DELETE": 600, "$APPEND_a": 400}, {"$APPEND_,": 9, "$APPEND_a": 1}
    tags = commonest_tags([large, small], 4)
    assert tags == (KEEP, "$UNKNOWN", "$APPEND_,", "$DELETE")
    assert (coverage(tags, large), coverage(tags, small)) == (60, 90)


def test_words_are_split_as_in_the_corpora():
    text = """Mr. O'Neil's ten-year-old (U.S.) can't pay $3,000.50, "see" http://a.b/c?d=1."""
    assert " ".join(plain_text.split_words(text)) == (
        """Mr. O'Neil 's ten-year-old ( U.S. ) ca n't pay $ 3,000.50 , " see " http://a.b/c?d=1 ."""
    )


@pytest.mark.parametrize(
    ("text", "corrected", "expected"),
    [
        ("  He  go\tschool \r", "He goes to school .", "  He  goes to\tschool. \r"),
        ("However  it   don't", "However , it does n't", "However,  it   doesn't"),
        ("Cats,dogs  and the  (mice)", "Cats dogs and ( the mice )", "Cats dogs  and (the mice)"),
        ("Cats,dogs", "Cats and dogs", "Cats and dogs"),
        ("He said hello  now", 'He said " hello " now', 'He said "hello"  now'),
        ("cat  sat", "The cat sat", "The cat  sat"),
        ("it is", "it 's", "it's"),
        ("I can't go", "I ca not go", "I can not go"),
        ("Won't it", "Wo it", "Will it"),
        ('Go home" and left.', 'Go home " then and left .', 'Go home" then and left.'),
        ("She said 'go home'", "She said , ' go home '", "She said, 'go home'"),
    ],
)
def test_only_the_spacing_around_an_edit_changes(text, corrected, expected):
    words = plain_text.split_words(text)
    assert plain_text.with_words(text, words, corrected.split()) == expected


@hypothesis.settings(max_examples=100)
@hypothesis.given(st.lists(st.text() | st.text("An't.? \"\u0301\u200d"), max_size=3), st.booleans())
def test_text_without_a_correction_comes_back_as_it_was(lines, tokenised):
    assert corrected_lines(lines, lambda sentences: sentences, tokenised) == lines
    for line in lines:
        assert "".join(plain_text.split_words(line)) == "".join(line.split())

"""A model that writes loses the end of its longest field, and no name, prefix or question."""

import re

import numpy as np
import pytest

from isoflop.data.rows.named_fields import T5S_FIELDS, FieldTruncator
from isoflop.data.rows.truncation import truncate_longest_first
from isoflop.objectives.downstream.text_to_text import TextToText
from isoflop.tasks.built_in import BUILT_IN
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.sources import open_store
from tests import tiny

LONG = " ".join(["the cook finds a letter"] * 100)


@pytest.fixture(scope="module")
def letters(corpus):
    """A vocabulary that can spell any name, with a token for each byte."""
    catalog = Catalog(vocabulary_kind="bytes")
    return catalog.vocabulary_for(catalog.mixture(None, (str(corpus),)))


def cut(vocabulary, text, room, own=(), second=None):
    tokens, last = map(np.array, vocabulary.encode([text, second or ""]))
    kept = FieldTruncator(vocabulary, own).cut(tokens, room, last if second else None)
    assert len(kept) == room
    return vocabulary.decode(kept)


def test_any_number_of_texts_lose_tokens_as_if_one_at_a_time():
    chance = np.random.default_rng(0)
    for _ in range(300):
        lengths, room = chance.integers(9, size=chance.integers(1, 6)), chance.integers(25)
        found = truncate_longest_first(list(map(np.arange, lengths)), room)
        while lengths.sum() > room:
            lengths[len(lengths) - 1 - lengths[::-1].argmax()] -= 1
        assert list(map(len, found)) == lengths.tolist()


@pytest.mark.parametrize("names", T5S_FIELDS, ids="-".join)
def test_only_the_long_field_is_cut_wherever_it_stands(letters, names):
    for prefix in ("", "a task "):
        for long in names:
            fields = [f"{name}: {LONG if name == long else 'is it so'}" for name in names]
            kept = cut(letters, prefix + " ".join(fields), 160)
            before, after = (prefix + " ".join(fields)).split(LONG)
            middle = kept.removeprefix(before).removesuffix(after)
            assert (kept, LONG[: len(middle)]) == (before + middle + after, middle)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"boolq passage: one question: {LONG} question: is it so", "question: is it so"),
        (f"question: why context: {LONG} context: no", "question: why context: the cook"),
        (
            f"race question: why A: yes B: no C: up D: down article: A: hi B: {LONG} D: bye",
            "race question: why A: yes B: no C: up D: down article: A: hi B: the",
        ),
    ],
)
def test_a_name_within_a_long_text_costs_no_short_field(letters, text, wanted):
    assert wanted in cut(letters, text, 120)


def test_a_single_text_loses_its_end(letters):
    text = f"summarize: {LONG[:90]} passage: {LONG} question: who knows"
    assert text.startswith(cut(letters, text, 120))


def test_a_users_names_and_a_pair_without_names_are_fields_too(letters):
    text = f"judge story: {LONG} claim: it rained"
    assert not cut(letters, text, 60).endswith("rained")
    assert cut(letters, text, 60, own=[("story", "claim")]).endswith(" claim: it rained")
    assert cut(letters, f"{LONG} it rained", 60, second="it rained").endswith("it rained")
    assert LONG.startswith(cut(letters, LONG, 60, second="a referent"))


def test_every_benchmark_keeps_its_prefix_and_all_its_names(benchmarks, letters):
    checked = 0
    for name in BUILT_IN:
        if not name.startswith(("glue", "super_glue", "squad", "race")):
            continue
        store = open_store(BUILT_IN[name](str(benchmarks)), "train", letters)
        whole = letters.decode(store["inputs"][0])
        names = re.findall(r"\w+:", whole)
        length = len(store["inputs"][0]) - len(whole.partition(names[-1])[2]) - 1
        objective = TextToText(input_length=length, target_length=8)
        if len(names) > 1:
            kept = letters.decode(objective.rows(store, tiny.T5, letters.ids).example(0)[0][1:])
            assert re.search(".*".join([whole.partition(":")[0], *names[1:]]), kept), name
            checked += 1
    assert checked >= 16

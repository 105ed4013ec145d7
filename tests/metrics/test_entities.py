import random

import pytest
import seqeval.metrics
from seqeval.scheme import BILOU

from isoflop.metrics.entities import ENTITY_METRICS, entities_in, marks_entities


def tag_set(prefixes, types=("PER", "creative-work")):
    return ["O", *(f"{prefix}-{name}".rstrip("-") for prefix in prefixes for name in types)]


def scores(targets, predictions):
    return [metric(targets, predictions) for metric in ENTITY_METRICS.values()]


def seqevals(targets, predictions, **options):
    functions = (getattr(seqeval.metrics, f"{name}_score") for name in ENTITY_METRICS)
    return [100 * score(targets, predictions, zero_division=0, **options) for score in functions]


@pytest.mark.parametrize(
    "tags", [tag_set("BI"), tag_set("I"), tag_set("BIES"), tag_set("BIES", [""])], ids=str
)
def test_scores_equal_seqevals_on_random_and_so_ill_formed_tags(tags):
    chance = random.Random(0)
    for size in (1, 1, 1, 2, 3, 300):
        targets = [chance.choices(tags, k=chance.randint(1, 9)) for _ in range(size)]
        guesses = [[chance.choice([t, t, chance.choice(tags)]) for t in one] for one in targets]
        assert scores(targets, guesses) == pytest.approx(seqevals(targets, guesses))
    assert 20 < scores(targets, guesses)[0] < 90


def test_bilou_equals_seqevals_strict_mode_since_its_default_knows_no_l_or_u():
    chance = random.Random(0)
    chunks = [["O"], ["U-A"], ["U-B"], ["B-A", "L-A"], ["B-B", "L-B"], ["B-A", "I-A", "L-A"]]
    sentences = [[t for chunk in chance.choices(chunks, k=9) for t in chunk] for _ in range(200)]
    pairs = [(a, b) for a in sentences[:50] for b in sentences[50:] if len(a) == len(b)]
    targets, guesses = map(list, zip(*pairs, strict=True))
    expected = seqevals(targets, guesses, mode="strict", scheme=BILOU)
    assert scores(targets, guesses) == pytest.approx(expected)
    assert 0 < expected[0] < 100


def test_an_entity_is_right_only_in_type_and_in_both_ends():
    targets = [["B-PER", "I-PER", "O", "B-LOC"], ["I-ORG", "B-ORG"]]
    guesses = [["B-PER", "O", "O", "B-LOC"], ["B-LOC"]]  # A decoder may write too few.
    assert entities_in(targets[1]) == [("ORG", 0, 1), ("ORG", 1, 2)]
    assert scores(targets, guesses) == pytest.approx([200 / 7, 100 / 3, 25])
    assert scores([["O"]], [["zebra"]]) == [0, 0, 0]


def test_the_standard_error_resamples_sentences():
    # F1 is then the share of sentences that are right, whose error is a binomial's.
    targets, guesses = [["B-A", "B-A"]] * 100, [["B-A", "B-A"], ["B-B", "B-B"]] * 50
    assert ENTITY_METRICS["f1"].standard_error(targets, guesses) == pytest.approx(5, rel=0.1)


def test_plain_tags_are_told_from_entities():
    assert all(map(marks_entities, [tag_set("BI"), tag_set("I"), ["B", "I", "O"], tag_set("U")]))
    assert not any(map(marks_entities, [["NOUN", "X"], ["O"], ["O", "S", "N"], ["B-PER", "ADJ"]]))

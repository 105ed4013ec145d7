import pytest

from isoflop.evaluation.collapse import has_collapsed
from isoflop.metrics.labels import Grouped

LABELS = ["yes", "no"] * 100
RARE = ["no"] * 196 + ["yes"] * 4
NUMBERS = [n / 40 for n in range(200)]
TAGS = [["O"] * (1 + n % 7) + ["B-PER"] for n in range(200)]
TEXTS = [[f"answer {n}", "another"] for n in range(200)]


@pytest.mark.parametrize(
    ("targets", "predictions", "collapsed"),
    [
        (LABELS, ["yes"] * 200, True),
        (LABELS, ["yes"] * 199 + ["no"], True),
        (LABELS, ["yes"] * 180 + ["no"] * 20, False),
        (LABELS, LABELS[::-1], False),
        (RARE, ["no"] * 200, True),
        (RARE, ["no"] * 199 + ["yes"], False),
        (["yes"] * 200, ["yes"] * 200, False),
        ([Grouped("yes", n) for n in range(200)], ["yes"] * 200, False),
        ([Grouped(label, n // 4) for n, label in enumerate(LABELS)], ["no"] * 200, True),
        (NUMBERS, [2.5] * 200, True),
        (NUMBERS, [2.5 + number / 1000 for number in NUMBERS], True),
        (NUMBERS, [2 + number / 5 for number in NUMBERS], False),
        ([1e5 * number for number in NUMBERS], NUMBERS, False),
        ([number / 1e4 for number in NUMBERS], [number / 1e4 for number in NUMBERS], False),
        (TAGS, [["O"] * len(tags) for tags in TAGS], True),
        (TAGS, [tags[::-1] for tags in TAGS], False),
        (TEXTS, [""] * 200, True),
        (TEXTS, ["the the the"] * 200, True),
        (TEXTS, [texts[0] for texts in TEXTS], False),
        ([["a"], ["a", "b"], []] * 50, [[]] * 150, True),
    ],
)
def test_constant_predictions_of_any_kind_are_a_collapse(targets, predictions, collapsed):
    assert has_collapsed(targets, predictions) == collapsed

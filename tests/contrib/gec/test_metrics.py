"""MaxMatch and GLEU, against cases worked out by hand and against published scores."""

import itertools
import math

import hypothesis
import pytest
from etils import epath
from hypothesis import strategies as st

from isoflop.contrib.gec.annotated import read_annotated
from isoflop.contrib.gec.metrics import METRICS, edit_counts, edit_scores
from isoflop.data.readers.text_files import ReadWarnings


def target(source, *annotators):
    edits = [[(start, stop, texts) for start, stop, *texts in own] for own in annotators]
    return {"source": source, "edits": edits}


def real_targets(real, name):
    return [
        one.as_target()
        for one in read_annotated(epath.Path(real / "data/gec" / name), ReadWarnings())
    ]


@pytest.mark.parametrize(
    ("source", "gold", "hypothesis", "counts"),
    [
        # The scorer's paper: inserting "a" is the annotator's "word" to "a word".
        ("feeds word into PB", [(1, 2, "a word"), (3, 4, "it")], "feeds a word into PB", (1, 1, 2)),
        ("a b c d", [(0, 2, "x y"), (3, 4, "z")], "x y c d", (1, 1, 2)),  # Merged.
        ("a b c d", [(0, 1, "x"), (1, 2, "y"), (3, 4, "z")], "x y c d", (2, 2, 3)),  # Apart.
        ("a b c d e", [(0, 4, "x b c y"), (4, 5, "z")], "x b c y e", (1, 1, 2)),
        ("a b c d", [(0, 2, "x y")], "x b c d", (0, 1, 1)),  # Half an edit is none.
        ("a b c", [(0, 2, "b a"), (2, 3, "")], "b a c", (1, 1, 2)),
        ("a b", [(0, 1, "x", "y")], "y b", (1, 1, 1)),  # Either correction will do.
        ("a b c d", [], "x b c y", (0, 1, 0)),  # Wrong edits merge over two words,
        ("a b c d e", [], "x b c d y", (0, 2, 0)),  # but not over three,
        ("a b c", [(1, 2, "y")], "x y z", (1, 3, 1)),  # nor over a right edit.
        ("a b", [(1, 1, "x")], "a x x b", (1, 2, 1)),  # An insertion is right once.
        ("a b", [(0, 0, "x"), (0, 0, "y"), (1, 2, "")], "x y a b", (2, 2, 3)),
        ("a b", [(0, 1, "x")], "", (0, 1, 1)),
        ("", [], "a", (0, 1, 0)),
        # An edit that keeps three words is not matched, even where the whole sentence is right.
        ("a b c d e", [(0, 4, ", a b c d ,")], ", a b c d , e", (0, 2, 1)),
        ("a b c d e", [(0, 4, ", a b c d ,"), (4, 5, "f")], ", a b c d , e", (0, 2, 2)),
    ],
)
def test_edits_are_counted_as_by_hand(source, gold, hypothesis, counts):
    assert edit_counts([target(source, gold)], [hypothesis]) == [counts]


def test_scores_weigh_precision_twice():
    targets = [target("a b c d e f g", [(0, 1, "x"), (2, 3, "y"), (3, 4, ""), (4, 5, "z")])]
    scores = [METRICS[name](targets, ["x b c d e f w"]) for name in ("precision", "recall", "f05")]
    assert scores == pytest.approx([50, 25, 1.25 * 50 * 25 / (0.25 * 50 + 25)])


def test_the_annotator_is_chosen_by_the_score_so_far():
    few, many = [(0, 1, "x")], [(0, 1, "x"), (1, 2, "y"), *((n, n + 1, "z") for n in range(2, 9))]
    sentence, hypothesis = target("a b c d e f g h i", many, few), "x y c d e f g h i"
    # Alone, 2 of 2 with 9 gold edits gives 2.5 / 4.25, and 1 of 2 with 1 gives 1.25 / 2.25.
    assert edit_counts([sentence], [hypothesis]) == [(2, 2, 9)]
    # After five right edits they give 8.75 / 10.5 and 7.5 / 8.5.
    right = [target("a", [(0, 1, "x")])] * 5
    assert edit_counts([*right, sentence], [*"xxxxx", hypothesis])[-1] == (1, 2, 1)
    # With nothing right, the annotator who asks for less.
    assert edit_counts([sentence], [sentence["source"]]) == [(0, 0, 1)]


def readings(source, hypothesis):
    """By brute force: each list of edits that a path of least distance can be cut into."""

    def paths(i, j):
        if (i, j) == (len(source), len(hypothesis)):
            yield [(i, j)]
        for a, b in ((i + 1, j + 1), (i + 1, j), (i, j + 1)):
            if a <= len(source) and b <= len(hypothesis):
                yield from ([(i, j), *rest] for rest in paths(a, b))

    def cost(step, replacing):
        (i, j), (a, b) = step
        return replacing * (source[i] != hypothesis[j]) if a > i and b > j else 1

    def as_edit(run):
        (i, j), (a, b) = run[0][0], run[-1][1]
        return (i, a, " ".join(hypothesis[j:b])), len(run), any(cost(step, 1) for step in run)

    every, allowed = [list(itertools.pairwise(path)) for path in paths(0, 0)], set()
    for replacing in (1, 2):
        costs = [sum(cost(step, replacing) for step in path) for path in every]
        allowed |= {
            s for path, c in zip(every, costs, strict=True) if c == min(costs) for s in path
        }
    for path in filter(allowed.issuperset, every):
        for cuts in itertools.product([False, True], repeat=len(path) - 1):
            numbers = itertools.accumulate([0, *cuts])
            runs = [list(run) for _, run in itertools.groupby(path, lambda _, n=numbers: next(n))]
            if all(sum(not cost(step, 1) for step in run) <= 2 for run in runs):
                yield list(map(as_edit, runs))


@hypothesis.settings(max_examples=150)
@hypothesis.given(*[st.text("abc", min_size=1, max_size=4)] * 2, st.data())
def test_the_search_finds_what_brute_force_finds(source, hypothesis, data):
    every = list(readings(source, hypothesis))
    drawn = [edit for edit, _, changes in data.draw(st.sampled_from(every)) if changes]
    gold = {e for e in drawn if " ".join(source[e[0] : e[1]]) != e[2] and data.draw(st.booleans())}
    hypothesis_edits = [edit for edit in drawn if edit in gold]
    if len({edit[:2] for edit in hypothesis_edits}) < len(hypothesis_edits):
        return  # The order of two insertions matters, and is tested by hand.

    def rank(reading):
        matched = {edit: steps for edit, steps, _ in reading if edit in gold}
        steps = sum(steps for _, steps, _ in reading) - sum(matched.values())
        return -len(matched), steps, sum(changes for *_, changes in reading)

    missed, _, proposed = min(map(rank, every))
    never_made = (len(source), len(source), "z")
    sentence = target(" ".join(source), [*sorted(gold), never_made])
    assert edit_counts([sentence], [" ".join(hypothesis)]) == [(-missed, proposed, len(gold) + 1)]


def test_conll_2014_scores_99_for_an_annotator_and_no_recall_for_the_source(real):
    targets = real_targets(real, "conll14/conll14-test.m2")
    for annotator in (0, -1):
        own = [t["references"][annotator] for t in targets]
        assert 98.5 < METRICS["f05"](targets, own) == edit_scores(targets, own)["f05"] < 100
    sources = [t["source"] for t in targets]
    assert (METRICS["recall"](targets, sources), METRICS["f05"](targets, sources)) == (0, 0)


def test_gleu_takes_off_what_should_have_been_changed():
    targets = [{"source": "a b c d e f x", "references": ["a b c d e f g h"]}]
    # Of each order's n-grams, one is the source's and not the reference's.
    precisions = [(6 - 1) / 7, (5 - 1) / 6, (4 - 1) / 5, (3 - 1) / 4]
    expected = 100 * math.exp(1 - 8 / 7) * math.prod(precisions) ** 0.25
    assert METRICS["gleu"](targets, ["a b c d e f x"]) == pytest.approx(expected)
    assert METRICS["gleu"](targets, targets[0]["references"]) == pytest.approx(100)
    assert METRICS["gleu"](targets, [""]) == 0


@pytest.mark.parametrize(("split", "published"), [("dev", 38.21), ("test", 40.54)])
def test_gleu_of_jflegs_sources_is_the_published_one(real, split, published):
    targets = real_targets(real, f"jfleg/{split}.src")
    assert round(METRICS["gleu"](targets, [t["source"] for t in targets]), 2) == published

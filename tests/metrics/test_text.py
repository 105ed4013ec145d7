"""The metrics of a user's own task, against hand calculations, sacrebleu and rouge_score."""

import pytest
import sacrebleu
from rouge_score import rouge_scorer

from isoflop.metrics.official import OFFICIAL
from isoflop.metrics.text import ROUGE_NAMES, TEXT_METRICS
from isoflop.tasks.built_in import BUILT_IN
from isoflop.tasks.kinds import kind_named

SCRIPTS = {
    "chinese": "山上有雪，路很滑，请慢走！",
    "japanese": "ｺｰﾋｰを二杯、ください。",
    "thai": "ฉันดื่มน้ำทุกวัน",
    "russian": "Ёж спит под старой елью…",
    "arabic": "ذهب الولد إلى المدرسة، ثم عاد؟",
    "persian": "من می\u200cخواهم کتاب بخوانم",
    "hindi": "वह रोज़ सुबह दूध पीता है।",
    "korean": "오늘은 날씨가 아주 좋다",
    "one word": "yes",
    "symbols": "<=>",
    "lines": "First ﬁgure:\n\tx² = 4",
}


def score(name, target, prediction):
    return TEXT_METRICS[name]([target], [prediction])


@pytest.mark.parametrize("text", SCRIPTS.values(), ids=SCRIPTS)
def test_the_best_that_a_vocabulary_can_write_scores_100(vocabulary, text):
    written = vocabulary.decode(vocabulary.encode([text])[0])
    for name in TEXT_METRICS:
        assert score(name, text, written) == pytest.approx(100), name
        assert score(name, text, "") == 0, name


@pytest.mark.parametrize(
    ("target", "wrong"),
    [
        ("y = -2", "y = 2"), ("2.5 m", "25 m"), ("2.5", "5.2"), ("k < 7", "k > 7"), ("F#", "F"),
        ("a != b", "a = b"), ("vitamin A", "vitamin"), ("$40", "40%"), ("?", "!"), ("काम", "कम"),
        ("ข้าว", "ขาว"), ("мир", "миг"), ("买", "卖"),
    ],
)  # fmt: skip
def test_signs_symbols_and_marks_count(target, wrong):
    assert score("em", target, wrong) == 0
    for name in TEXT_METRICS:
        assert score(name, target, wrong) < 90, name


def test_exact_match_passes_over_case_and_spacing_and_accuracy_does_not():
    assert score("em", "Y=-2.5", "y = - 2. 5") == 100  # As an uncased WordPiece writes it.
    assert score("em", "2 5", "25") == 0
    assert score("accuracy", "Y=-2.5", "y=-2.5") == 0


def test_overlap_is_counted_by_character_where_words_have_no_spaces():
    target, guess = "我爱喝绿茶。", "我爱茶"
    assert [score(name, target, guess) for name in ("f1", "rouge1")] == pytest.approx([75, 75])
    assert score("rouge2", target, guess) == pytest.approx(100 * 2 * 1 / (4 + 2))
    assert score("f1", "Кот спит дома.", "кот ест") == pytest.approx(100 * 2 * 1 / (3 + 2))
    assert score("f1", ["-3 °C", "cold"], "3 °C") == pytest.approx(100 * 2 * 2 / (3 + 3))


@pytest.mark.parametrize(
    ("tokenize", "targets", "guesses"),
    [
        ("zh", ["他明早坐火车去北京。", "我有3个pen"], ["他明早坐飞机去北京。", "我有pen"]),
        ("intl", ["The cat, it seems, sat on 2.5 mats."], ["The cat, it seems, lay on 2.5 mats"]),
    ],
)  # fmt: skip
def test_bleu_is_sacrebleus_for_the_language(tokenize, targets, guesses):
    theirs = sacrebleu.corpus_bleu(guesses, [targets], tokenize=tokenize).score
    assert 0 < theirs < 100
    assert TEXT_METRICS["bleu"](targets, guesses) == pytest.approx(theirs)


@pytest.mark.parametrize("name", ROUGE_NAMES)
def test_rouge_of_plain_english_is_rouge_scores(name):
    pair = 'The mayor said: "No."\nShe didn\'t stay, though.', "She didn't go.\nThe mayor said yes!"
    theirs = rouge_scorer.RougeScorer([name]).score(*pair)[name].fmeasure
    assert score(name, *pair) == pytest.approx(100 * theirs)


def test_every_benchmark_keeps_its_official_scorer():
    general = set(TEXT_METRICS.values()) - {TEXT_METRICS["accuracy"]}
    for name, dataset in BUILT_IN.items():
        declared = getattr(dataset, "declaration", None)
        if getattr(declared, "kind", "corpus") != "corpus":
            metrics = kind_named(declared.kind).metrics_named(
                declared.metrics, declared.labels, declared.name
            )
            assert general.isdisjoint(metrics.values()), name
    assert OFFICIAL.keys() <= BUILT_IN.keys()
    own = kind_named("generation").metrics_named(["em", "squad_em"], [], "my_questions")
    assert [metric(["The Nile."], ["nile"]) for metric in own.values()] == [0, 100]

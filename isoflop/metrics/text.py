"""Metrics of text. For EM and F1 a target may list several answers, or none if there is none."""

import collections
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

from isoflop.metrics.metric import Metric, Units

ROUGE_NAMES = ("rouge1", "rouge2", "rougeLsum")

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


def answer_words(text: str) -> list[str]:
    """SQuAD's normal form: lower case, without punctuation or articles."""
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _best_answer(likeness: Callable[[list[str], list[str]], float]) -> Metric:
    def best(target: str | Sequence[str], prediction: str) -> float:
        answers = filter(None, map(answer_words, [target] if isinstance(target, str) else target))
        return max(likeness(answer, answer_words(prediction)) for answer in list(answers) or [[]])

    return Metric(lambda targets, predictions: list(map(best, targets, predictions)))


def _overlap(answer: list[str], guess: list[str]) -> float:
    shared = (collections.Counter(answer) & collections.Counter(guess)).total()
    return 2 * shared / (len(answer) + len(guess)) if answer or guess else 1.0


def _ngram_counts(targets: Sequence[str], predictions: Sequence[str]) -> list[list[int]]:
    import sacrebleu

    scorer = sacrebleu.BLEU(tokenize="intl", effective_order=True)
    each = map(scorer.sentence_score, predictions, ([target] for target in targets))
    return [[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in each]


def _corpus_bleu(counts: Units) -> float:
    import sacrebleu

    length, reference_length, *rest = counts.sum(axis=0).tolist()
    return sacrebleu.BLEU.compute_bleu(rest[:4], rest[4:], length, reference_length, "exp").score


def rouge(name: str) -> Metric:
    """The mean F-measure, without stemming. As in T5, " . " ends a sentence too."""

    def units(targets: Sequence[str], predictions: Sequence[str]) -> list[Any]:
        from rouge_score import rouge_scorer

        scorer = rouge_scorer.RougeScorer([name])
        return [
            scorer.score(*(text.replace(" . ", " .\n") for text in pair))[name].fmeasure
            for pair in zip(targets, predictions, strict=True)
        ]

    return Metric(units)


exact_match = _best_answer(lambda answer, guess: answer == guess)
word_f1 = _best_answer(_overlap)
bleu = Metric(_ngram_counts, _corpus_bleu)


TEXT_METRICS = {"em": exact_match, "f1": word_f1, "bleu": bleu} | {n: rouge(n) for n in ROUGE_NAMES}

"""Metrics of text in any script. A target is one answer, or a list of those that are right."""

import collections
import types
import unicodedata
from collections.abc import Callable, Sequence

import regex

from isoflop.metrics.labels import Grouped
from isoflop.metrics.metric import Metric, Units

Target = str | Sequence[str]
Tokenizer = Callable[[str], list[str]]

ROUGE_NAMES = ("rouge1", "rouge2", "rougeLsum")

# Scripts without spaces between words: Chinese, Japanese, Thai, Lao, Khmer, Burmese.
_UNSPACED = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{lb=SA}]&&[\p{L}\p{Nl}]]"
_CHARACTER = regex.compile(rf"{_UNSPACED}\p{{M}}*", regex.V1)
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
_WORD_OR_SYMBOL = regex.compile(rf"{_CHARACTER.pattern}|{_LETTER}+|\S", regex.V1)
_NUMBER = rf"(?:(?<!{_LETTER})[-+−])?\d+(?:[.,]\d+)*{_LETTER}*"
_TOKEN = regex.compile(rf"{_NUMBER}|!=|{_WORD_OR_SYMBOL.pattern}", regex.V1)
_PUNCTUATION = regex.compile(r"[\p{Terminal_Punctuation}\p{Quotation_Mark}¿¡]")
_INVISIBLE = regex.compile(r"[\p{Cc}\p{Cf}]")


def normalise(text: str) -> str:
    """What a vocabulary can write of a text: NFKC, with single spaces for all that is invisible."""
    return " ".join(_INVISIBLE.sub(" ", unicodedata.normalize("NFKC", text)).split())


def words_and_symbols(text: str) -> list[str]:
    """All of the text but its case and spacing: "X=-5" gives x, =, - and 5."""
    return _WORD_OR_SYMBOL.findall(normalise(text).casefold())


def tokens(text: str) -> list[str]:
    """Words, signed numbers and symbols, without case, quotes or the punctuation of sentences.

    "So, X=-1.5." gives so, x, = and -1.5. In a script without spaces each character is a word.
    """
    found = _TOKEN.findall(normalise(text).casefold())
    return [token for token in found if not _PUNCTUATION.fullmatch(token)] or found


def exact_match(tokenize: Tokenizer) -> Metric:
    return _best_answer(tokenize, lambda answer, guess: answer == guess)


def token_f1(tokenize: Tokenizer) -> Metric:
    def overlap(answer: list[str], guess: list[str]) -> float:
        shared = (collections.Counter(answer) & collections.Counter(guess)).total()
        return 2 * shared / (len(answer) + len(guess)) if answer or guess else 1.0

    return _best_answer(tokenize, overlap)


def bleu(prepare: Callable[[str], str], effective_order: bool) -> Metric:
    """sacrebleu's corpus BLEU, with `intl` tokenisation of what `prepare` returns.

    `effective_order` leaves out n-grams that are longer than every prediction.
    """

    def counts(targets: Sequence[Target], predictions: Sequence[str]) -> list[list[int]]:
        import sacrebleu

        scorer = sacrebleu.BLEU(tokenize="intl", effective_order=True)
        references = (list(map(prepare, _answers(target))) for target in targets)
        each = map(scorer.sentence_score, map(prepare, predictions), references)
        return [[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in each]

    def total(counts: Units) -> float:
        import sacrebleu

        length, reference_length, *rest = counts.sum(axis=0).tolist()
        return sacrebleu.BLEU.compute_bleu(
            rest[:4], rest[4:], length, reference_length, "exp", effective_order=effective_order
        ).score

    return Metric(counts, total)


def rouge(name: str, tokenize: Tokenizer | None) -> Metric:
    """The mean F-measure, without stemming. As in T5, " . " ends a sentence too.

    Without `tokenize`, it is rouge_score's own, which reads only a to z and digits.
    """

    def units(targets: Sequence[Target], predictions: Sequence[str]) -> list[float]:
        from rouge_score import rouge_scorer

        own = types.SimpleNamespace(tokenize=tokenize) if tokenize else None
        scorer = rouge_scorer.RougeScorer([name], tokenizer=own)

        def score(*pair: str) -> float:
            if tokenize and tokenize(pair[0]) == tokenize(pair[1]):
                return 1.0  # Also a single word, which has no bigram.
            return scorer.score(*(text.replace(" . ", " .\n") for text in pair))[name].fmeasure

        pairs = zip(targets, predictions, strict=True)
        return [max(score(one, guess) for one in _answers(target)) for target, guess in pairs]

    return Metric(units)


def _answers(target: Target) -> Sequence[str]:
    """Where no answer is right, the right prediction is empty."""
    target = target.label if isinstance(target, Grouped) else target
    return [target] if isinstance(target, str) else target or [""]


def _best_answer(tokenize: Tokenizer, likeness: Callable[[list[str], list[str]], float]) -> Metric:
    def best(target: Target, prediction: str) -> float:
        answers, guess = list(filter(None, map(tokenize, _answers(target)))), tokenize(prediction)
        return max(likeness(answer, guess) for answer in answers or [[]])

    return Metric(lambda targets, predictions: list(map(best, targets, predictions)))


TEXT_METRICS = {
    "accuracy": exact_match(lambda text: normalise(text).split()),
    "em": exact_match(words_and_symbols),
    "f1": token_f1(tokens),
    "bleu": bleu(lambda text: _CHARACTER.sub(r" \g<0> ", normalise(text)), effective_order=True),
    **{name: rouge(name, tokens) for name in ROUGE_NAMES},
}

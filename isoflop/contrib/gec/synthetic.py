"""Makes learners' errors in clean English, for the first stage of training."""

import random
from collections.abc import Callable, Mapping

from isoflop.contrib.gec.edits import tags

# The words that take the place of the word at an index, or None if the error cannot be made there.
Mistake = Callable[[list[str], int, random.Random], list[str] | None]

_ARTICLES = ("the", "a", "an")
_PREPOSITIONS = ("in", "on", "at", "to", "for", "of", "with", "about", "from", "by", "into")
_HELPERS = ("is", "are", "be", "was", "have", "has", "will", "that", "it", "and")
_CONFUSED = [
    group.split()
    for group in (
        "is are", "was were", "has have", "do does", "this these", "that those", "much many",
        "who which that", "their there", "then than", "it they", "its their", "them it",
        "will would", "can could", "other another", "less fewer", "affect effect", "to too",
    )
]  # fmt: skip
_LETTERS = "aeiouaeioulnrstc"
_TRIES = 8


def _other(word: str, among: list[str] | tuple[str, ...], chance: random.Random) -> list[str]:
    chosen = chance.choice([other for other in among if other != word.lower()])
    return [chosen.capitalize() if word.istitle() else chosen]


def _misuse(kind: tuple[str, ...], usual: tuple[str, ...]) -> Mistake:
    """Drops a word of this kind or uses another, or now and then adds a `usual` one."""

    def mistake(words: list[str], at: int, chance: random.Random) -> list[str] | None:
        word = words[at]
        if word.lower() in kind:
            return [] if chance.random() < 0.6 else _other(word, kind, chance)
        fits = word.islower() and word not in _HELPERS and words[at - 1].lower() not in kind
        return [chance.choice(usual), word] if fits and chance.random() < 0.05 else None

    return mistake


def _transformation(prefix: str, otherwise: str | None = None) -> Mistake:
    """With `otherwise`, a word that looks like one of that kind too is left alone."""

    def mistake(words: list[str], at: int, chance: random.Random) -> list[str] | None:
        variants = tags.variants(words[at])
        forms = sorted({form for tag, form in variants.items() if tag.startswith(prefix)})
        after_determiner = at > 0 and words[at - 1].lower() in (*_ARTICLES, "of")
        if not forms or not words[at].islower() or (otherwise and after_determiner):
            return None
        return [chance.choice(forms)]

    return mistake


def _confusion(words: list[str], at: int, chance: random.Random) -> list[str] | None:
    groups = [group for group in _CONFUSED if words[at].lower() in group]
    return _other(words[at], chance.choice(groups), chance) if groups else None


def _helper(words: list[str], at: int, chance: random.Random) -> list[str] | None:
    if words[at] in _HELPERS:
        return []
    fits = words[at].islower() and chance.random() < 0.05
    return [chance.choice(_HELPERS), words[at]] if fits else None


def _punctuation(words: list[str], at: int, chance: random.Random) -> list[str] | None:
    if words[at] in (",", "'s") or (words[at] == "." and chance.random() < 0.1):
        return []
    fits = at > 0 and words[at].isalpha() and words[at - 1].isalpha() and chance.random() < 0.02
    return [",", words[at]] if fits else None


def _spelling(words: list[str], at: int, chance: random.Random) -> list[str] | None:
    word = words[at]
    if len(word) < 5 or not (word.isalpha() and word.islower()):
        return None
    n, letter = chance.randrange(1, len(word) - 1), chance.choice(_LETTERS)
    middle = chance.choice(
        [word[n + 1], word[n + 1] + word[n], letter + word[n + 1], word[n] + word[n : n + 2]]
    )
    return [word[:n] + middle + word[n + 2 :]]


def _case(words: list[str], at: int, chance: random.Random) -> list[str] | None:
    word = words[at]
    if not word.islower():
        return [word.lower()]
    return [word.capitalize()] if chance.random() < 0.05 else None


def _hyphen(words: list[str], at: int, chance: random.Random) -> list[str] | None:
    return tags.hyphenated_parts(words[at])


def _repeat(words: list[str], at: int, chance: random.Random) -> list[str] | None:
    return [words[at]] * 2 if words[at].islower() else None


MISTAKES: Mapping[str, tuple[Mistake, float]] = {
    "article": (_misuse(_ARTICLES, ("the", "the", "the", "a")), 20),
    "preposition": (_misuse(_PREPOSITIONS, ("to", "of", "about", "in", "for")), 12),
    "noun_number": (_transformation(tags.NOUN_NUMBER), 14),
    "verb_form": (_transformation(tags.VERB_FORM, otherwise="noun"), 16),
    "confusion": (_confusion, 12),
    "helper": (_helper, 6),
    "punctuation": (_punctuation, 8),
    "spelling": (_spelling, 5),
    "case": (_case, 4),
    "hyphen": (_hyphen, 2),
    "repeat": (_repeat, 1),
}


def with_errors(
    words: list[str], rate: float, weights: Mapping[str, float], chance: random.Random
) -> list[str]:
    """About `rate` errors a word, and at least one if any can be made. No word gets two."""
    wanted = max(1, sum(chance.random() < rate for _ in words))
    made: dict[int, list[str]] = {}
    for kind in chance.choices(list(weights), list(weights.values()), k=wanted + _TRIES):
        for at in chance.sample(range(len(words)), len(words)):
            wrong = None if at in made else MISTAKES[kind][0](words, at, chance)
            if wrong is not None and wrong != [words[at]]:
                made[at] = wrong
                break
        if len(made) == wanted:
            break
    return [new for at, word in enumerate(words) for new in made.get(at, [word])]

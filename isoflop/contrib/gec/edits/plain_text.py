"""Splits English into words as the error corpora do, and puts corrected words back in place."""

import re
from collections.abc import Iterable, Sequence

import regex

from isoflop.contrib.gec.edits.alignment import differences

_CLITIC = r"(?:n['’]t|['’](?:s|m|d|re|ve|ll))\b"
_LETTERS = rf"(?:(?!{_CLITIC})\w)+"
_WORD = regex.compile(
    rf"""(?:https?://|www\.)\S*[\w/] | [\w.+-]{{1,64}}@[\w-]+(?:\.[\w-]+)+
    | (?:\p{{L}}\.){{2,}} | (?:mrs?|ms|dr|prof|vs)\. | {_CLITIC}
    | {_LETTERS} (?: (?:[-./&] | (?!{_CLITIC})['’] | (?<=\d)[,:](?=\d)) {_LETTERS} )*
    | \.{{2,}} | -{{2,}} | `` | '' | (?=\S)\X""",
    regex.VERBOSE | regex.IGNORECASE,
)
_LEANS_LEFT = re.compile(rf"[.,;:?!%)\]}}”’']+|{_CLITIC}", re.IGNORECASE)
_LEANS_RIGHT = re.compile(r"[(\[{“‘$£€#]|``")
_QUOTES = ('"', "'")
_WHOLE_WITHOUT_NOT = {"ca": "can", "wo": "will", "sha": "shall"}
_LOOSE_MARK, _TIGHT_MARK = re.compile(r"\s[.,;?!](?!\S)"), re.compile(r"\w[.,;?!](?!\S)")


def split_words(text: str) -> list[str]:
    """ "Don't, Tom." gives "Do", "n't", ",", "Tom" and ".". Only white space is left out."""
    return [word for chunk in text.split() for word in _WORD.findall(chunk)]


def is_tokenised(lines: Iterable[str], if_unclear: bool = False) -> bool:
    """Whether punctuation mostly stands apart from its words."""
    lead = sum(len(_LOOSE_MARK.findall(s)) - len(_TIGHT_MARK.findall(s)) for s in lines)
    return lead > 0 if lead else if_unclear


def with_words(
    text: str, words: Sequence[str], corrected: Sequence[str], tokenised: bool = False
) -> str:
    """The text, with `corrected` in place of its `words`. Untouched spacing stays as it is."""
    gaps, end = [], 0
    for word in words:
        start = text.index(word, end)
        gaps.append(text[end:start])
        end = start + len(word)
    # Where each corrected word stands in the text: a new one, where the words that it replaces do.
    places: list[int] = []
    done = 0
    for start, stop, first, last in [*differences(words, corrected), (len(words), 0, 0, 0)]:
        replaced = [*range(start, stop), *[-1] * (last - first)][: last - first]
        places += [*range(done, start), *replaced]
        done = stop

    opens = _quotes_opening(words, gaps, corrected, places)
    parts = gaps[:1]
    for number, (word, place) in enumerate(zip(corrected, places, strict=True)):
        if number:
            before, gap = corrected[number - 1], gaps[place] if place > 0 else ""
            neighbours = place > 0 and places[number - 1] == place - 1
            tight = opens.get(number - 1) or not opens.get(number, not _is_tight(before, word))
            if neighbours and _shape(before, word) == _shape(*words[place - 1 : place + 1]):
                parts.append(gap)
            elif tokenised or not tight:
                parts.append(gap or " ")
        was_negated = place >= 0 and _has_not_after(words, place)
        stranded = was_negated and not tokenised and not _has_not_after(corrected, number)
        parts.append(_made_whole(word) if stranded else word)
    return "".join([*parts, text[end:]])


def _quotes_opening(
    words: Sequence[str], gaps: Sequence[str], corrected: Sequence[str], places: Sequence[int]
) -> dict[int, bool]:
    """Whether each straight quote opens. Spacing shows it for old ones; new ones alternate."""
    opens: dict[int, bool] = {}
    quoting = False
    for number, (word, place) in enumerate(zip(corrected, places, strict=True)):
        if word in _QUOTES and place >= 0 and words[place] == word:
            follows = place > 0 and not gaps[place] and not _LEANS_RIGHT.fullmatch(words[place - 1])
            opens[number] = quoting = not follows
        elif word == '"':
            opens[number] = quoting = not quoting
    return opens


def _has_not_after(words: Sequence[str], place: int) -> bool:
    return "".join(words[place + 1 : place + 2]).lower() in ("n't", "n’t")


def _made_whole(word: str) -> str:
    """What is left of "can't" or "won't" is no word."""
    whole = _WHOLE_WITHOUT_NOT.get(word.lower(), word)
    return word[0] + (whole.upper() if whole != word and word.isupper() else whole)[1:]


def _is_tight(left: str, right: str) -> bool:
    return bool(_LEANS_RIGHT.fullmatch(left) or _LEANS_LEFT.fullmatch(right))


def _shape(left: str, right: str) -> tuple[bool, ...]:
    """Pairs of one shape are spaced alike."""
    return _is_tight(left, right), left[-1].isalnum(), right[0].isalnum()

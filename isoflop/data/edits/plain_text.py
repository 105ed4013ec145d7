"""Splits English into words as the error corpora do, and puts corrected words back in place."""

import re
from collections.abc import Iterable, Sequence

import regex

from isoflop.data.edits.alignment import differences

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
_LOOSE_MARK, _TIGHT_MARK = re.compile(r"\s[.,;?!](?!\S)"), re.compile(r"\w[.,;?!](?!\S)")


def split_words(text: str) -> list[str]:
    """ "Don't, Tom." gives "Do", "n't", ",", "Tom" and ".". Only white space is left out."""
    return [word for chunk in text.split() for word in _WORD.findall(chunk)]


def looseness(lines: Iterable[str]) -> int:
    """Above 0 where punctuation mostly stands apart from its words, as in tokenised text."""
    return sum(len(_LOOSE_MARK.findall(s)) - len(_TIGHT_MARK.findall(s)) for s in lines)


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

    parts, quoting = gaps[:1], False
    for number, (word, place) in enumerate(zip(corrected, places, strict=True)):
        if number:
            before, gap = corrected[number - 1], gaps[place] if place > 0 else ""
            neighbours = place > 0 and places[number - 1] == place - 1
            if neighbours and _shape(before, word) == _shape(*words[place - 1 : place + 1]):
                parts.append(gap)
            elif tokenised or not (_is_tight(before, word) or (quoting and '"' in (before, word))):
                parts.append(gap or " ")
        parts.append(word)
        quoting ^= word == '"'
    return "".join([*parts, text[end:]])


def _is_tight(left: str, right: str) -> bool:
    return bool(_LEANS_RIGHT.fullmatch(left) or _LEANS_LEFT.fullmatch(right))


def _shape(left: str, right: str) -> tuple[bool, ...]:
    """Pairs of one shape are spaced alike."""
    return _is_tight(left, right), left[-1].isalnum(), right[0].isalnum()

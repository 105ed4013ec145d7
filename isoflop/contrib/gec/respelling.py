"""Gives a rewritten sentence back the spelling that its vocabulary lost."""

import difflib
import itertools
import re
from collections.abc import Sequence

from isoflop.contrib.gec.edits import plain_text
from isoflop.extend.data import Vocabulary

_ATOM = re.compile(r"\w+|\S")


def respelt(text: str, source: Sequence[str], vocabulary: Vocabulary) -> list[str]:
    """The words of `text`. Those that were copied from `source` are spelt as they were there.

    Otherwise an uncased vocabulary would turn "I do n't" into "i don't", and be scored for three
    edits that the model never made.
    """
    whole = " ".join(source)
    if vocabulary.decode(vocabulary.encode([whole])[0]) == whole:
        return text.split()
    seen = [_ATOM.findall(vocabulary.decode(ids)) for ids in vocabulary.encode_words(source)]
    starts = list(itertools.accumulate(map(len, seen), initial=0))
    written = list(_ATOM.finditer(text))
    matcher = difflib.SequenceMatcher(
        None, list(itertools.chain(*seen)), [atom[0] for atom in written], autojunk=False
    )
    words, done = [], 0
    for first, theirs, size in matcher.get_matching_blocks():
        for word, (start, stop) in zip(source, itertools.pairwise(starts), strict=True):
            if first <= start < stop <= first + size:
                before = text[done : written[theirs + start - first].start()]
                words += [*plain_text.split_words(before), word]
                done = written[theirs + stop - first - 1].end()
    return words + plain_text.split_words(text[done:])

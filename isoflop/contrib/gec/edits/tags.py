"""What each tag does to its word.

A sentence has one tag more than it has words. The first stands for its start, and can only append.
"""

import functools
from collections.abc import Mapping, Sequence

from isoflop.contrib.gec.edits import inflection

KEEP, DELETE, SPLIT = "$KEEP", "$DELETE", "$SPLIT_HYPHEN"
APPEND, REPLACE = "$APPEND_", "$REPLACE_"
# Stands for the tags that a model does not have, and changes nothing.
UNKNOWN = "$UNKNOWN"
# What each puts between a word and the next.
MERGES = {"$MERGE_SPACE": "", "$MERGE_HYPHEN": "-"}
CASE, VERB_FORM, NOUN_NUMBER = "$CASE_", "$VERB_FORM_", "$NOUN_NUMBER_"


@functools.lru_cache(maxsize=2**17)
def variants(word: str) -> Mapping[str, str]:
    """What each g-transformation makes of the word. Of two that agree, the first is learned."""
    cases = {
        "LOWER": word.lower(),
        "CAPITAL": word.capitalize(),
        "UPPER": word.upper(),
        "CAPITAL_1": word[:1] + word[1:].capitalize(),  # iPhone
        "UPPER_-1": word[:-1].upper() + word[-1:],  # CDs
    }
    forms = {CASE + name: form for name, form in cases.items()}
    forms |= {VERB_FORM + "_".join(n): form for n, form in inflection.verb_forms(word).items()}
    forms |= {NOUN_NUMBER + name: form for name, form in inflection.noun_forms(word).items()}
    return {tag: form for tag, form in forms.items() if form != word}


def hyphenated_parts(word: str) -> list[str]:
    parts = word.split("-")
    return parts if all(parts) else [word]


def apply_tags(words: Sequence[str], tags: Sequence[str]) -> list[str]:
    """A tag that does not fit its word, such as a verb's on an adjective, keeps it."""
    result = [tags[0].removeprefix(APPEND)] if tags[0].startswith(APPEND) else []
    joint = None
    for word, tag in zip(words, tags[1:], strict=True):
        made = _applied(word, tag)
        if made and joint is not None:
            result[-1] += joint + made.pop(0)
        result += made
        joint = MERGES.get(tag)
    return result


def _applied(word: str, tag: str) -> list[str]:
    if tag == KEEP:
        return [word]
    if tag == DELETE:
        return []
    if tag == SPLIT:
        return hyphenated_parts(word)
    if tag.startswith(APPEND):
        return [word, tag.removeprefix(APPEND)]
    if tag.startswith(REPLACE):
        return [tag.removeprefix(REPLACE)]
    return [variants(word).get(tag, word)]

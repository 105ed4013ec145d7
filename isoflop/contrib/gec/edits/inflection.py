"""The other forms of an English verb or noun, from lemminflect's dictionary."""

import itertools

VERB_FORMS = ("VB", "VBZ", "VBD", "VBN", "VBG")


def verb_forms(word: str) -> dict[tuple[str, str], str]:
    """For "go", ("VB", "VBZ") gives "goes". Of two verbs that are spelt alike, the first."""
    found: dict[tuple[str, str], str] = {}
    for forms in _paradigms(word, "VERB"):
        forms.setdefault("VBN", forms.get("VBD", ()))  # A regular verb lists only one of them.
        for before, after in itertools.permutations(VERB_FORMS, 2):
            if word in forms.get(before, ()) and forms.get(after):
                found.setdefault((before, after), forms[after][0])
    return found


def noun_forms(word: str) -> dict[str, str]:
    """For "child", "PLURAL" gives "children"."""
    found: dict[str, str] = {}
    for forms in _paradigms(word, "NOUN"):
        singular = forms.get("NN", ())
        plural = [form for form in forms.get("NNS", ()) if form not in singular]
        if word in singular and plural:
            found.setdefault("PLURAL", plural[0])
        elif word in plural and singular:
            found.setdefault("SINGULAR", singular[0])
    return found


def _paradigms(word: str, part_of_speech: str) -> list[dict[str, tuple[str, ...]]]:
    import lemminflect

    lemmas = lemminflect.getAllLemmas(word).get(part_of_speech, ()) if word.isalpha() else ()
    return [lemminflect.getAllInflections(lemma, part_of_speech) for lemma in lemmas]

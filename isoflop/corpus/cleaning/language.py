"""Which language a text is in: by CLD2, which is fast, or by langdetect, as for the released C4."""

import importlib.resources
import re
from types import ModuleType
from typing import Literal

from isoflop.errors import require_extra

Detector = Literal["cld2", "langdetect"]

# CLD2 refuses a text that holds control characters or noncharacters.
_REFUSED = re.compile(
    "[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\ufdd0-\ufdef"
    + "".join(chr(plane + 0xFFFE) + chr(plane + 0xFFFF) for plane in range(0, 0x110000, 0x10000))
    + "]"
)


def detect(text: str, detector: Detector) -> tuple[str, float]:
    """The likeliest language's code, with langdetect's probability or CLD2's share of the text."""
    return _by_cld2(text) if detector == "cld2" else _by_langdetect(text)


def codes(detector: Detector) -> set[str]:
    if detector == "cld2":
        import pycld2

        return {code for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    return {file.name for file in (importlib.resources.files(_langdetect()) / "profiles").iterdir()}


def _by_cld2(text: str) -> tuple[str, float]:
    import pycld2  # Gin loads this module on hosts that only train.

    try:
        _, _, guesses = pycld2.detect(text, isPlainText=True)
    except pycld2.error:
        _, _, guesses = pycld2.detect(_REFUSED.sub(" ", text), isPlainText=True)
    _, code, percent, _ = guesses[0]
    return code, percent / 100


def _by_langdetect(text: str) -> tuple[str, float]:
    langdetect = _langdetect()
    langdetect.DetectorFactory.seed = 0
    try:
        guesses = langdetect.detect_langs(text)
    except langdetect.LangDetectException:  # The text has no letters.
        guesses = []
    return (guesses[0].lang, guesses[0].prob) if guesses else ("un", 0.0)


def _langdetect() -> ModuleType:
    return require_extra("langdetect", "langdetect")

"""Models and tokenisers on Hugging Face. A mistyped path is kept off the network."""

import logging
import os
import re
from collections.abc import Sequence

from etils import epath
from rapidfuzz.distance import OSA

from isoflop import storage
from isoflop.errors import UserError

logger = logging.getLogger(__name__)

CONFIG_NAME = "config.json"
WHOLE_NAME = "tokenizer.json"
PIECE_FILES = (WHOLE_NAME, "vocab.txt", "vocab.json", "merges.txt", "spiece.model")
OPTION_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.(json|model|spm|sp|txt|vocab|safetensors|bin|gz|zip)$", re.IGNORECASE)


def is_name(source: storage.PathLike) -> bool:
    """Whether `source` is a name such as "gpt2" or "google-t5/t5-small", and not meant as a path.

    A path is what exists, ends like a file, lies in a folder that exists, or nearly spells one.
    """
    if not isinstance(source, str) or not _NAME.fullmatch(source) or _FILE_SUFFIX.search(source):
        return False
    path = storage.path_of(source)
    return not (path.exists() or ("/" in source and path.parent.exists()) or _misspelt(source))


def advice(source: storage.PathLike) -> str:
    """The end of a message that says that there is nothing at `source`."""
    nearest = _misspelt(os.fspath(source))
    meant = f" Did you mean {nearest}?" if nearest else ""
    return f"{meant} For Hugging Face, give a name with its owner, as in google-t5/t5-small."


def download(name: str, patterns: Sequence[str], revision: str | None = None) -> epath.Path:
    """Returns a folder with the repository's files that match `patterns`, and maybe others."""
    import huggingface_hub

    logger.info(
        "There is no folder %s, so it is taken from Hugging Face.", name, extra={"once": True}
    )
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
    except Exception as error:  # The hub's client has many kinds, and no common base.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"{name} is no file or folder here, and Hugging Face did not give it: {reason}"
        ) from error
    return epath.Path(folder)


def _misspelt(source: str) -> str | None:
    """The local path that differs from `source` by one slip in its first part, if there is one."""
    first, slash, rest = source.partition("/")
    near = (name for name in os.listdir() if OSA.distance(name.lower(), first.lower()) <= 1)
    paths = (f"{name}{slash}{rest}" for name in sorted(near))
    return next((path for path in paths if os.path.exists(path)), None)

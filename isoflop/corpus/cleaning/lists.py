"""The lists that rules consult: bad words, domains and URLs. Each has one entry a line."""

import json
import re
from collections.abc import Iterator

from etils import epath

from isoflop import storage
from isoflop.data.readers.text_files import UTF_8, Encoding, read_lines
from isoflop.errors import UserError

_SCHEME = re.compile(r"https?://(www\.)?")
_TRACKING = re.compile(r"\?(utm_|ref|feed).*")
_HOST = re.compile(r"(?:\w+://)?(?:[^/?#@]*@)?(?:www\.|\*?\.)?([^/?#:]*)")
_WORD_CHARACTER = re.compile(r"\w")


def normalised_url(url: str) -> str:
    """Without its scheme, "www.", tracking parameters and final slash."""
    return _TRACKING.sub("", _SCHEME.sub("", url)).rstrip("/")


def entries(file: epath.Path, encoding: Encoding = UTF_8) -> Iterator[str]:
    lines = (line.strip() for _, line in read_lines(file, encoding=encoding))
    return (line for line in lines if line and not line.startswith("#"))


class BadWords:
    """Words and phrases, which count in any case but not as part of a longer word."""

    def __init__(self, path: str, encoding: Encoding = UTF_8) -> None:
        import ahocorasick  # Gin loads this module on hosts that only train.

        self._automaton = ahocorasick.Automaton()
        for word in _read(path, "bad words", encoding):
            self._automaton.add_word(word.lower(), len(word.lower()))
        self._automaton.make_automaton()

    def find(self, text: str) -> str | None:
        """The first that the text holds, with a little of what is around it."""
        padded = f" {text.lower()} "
        for last, length in self._automaton.iter(padded):
            if not _WORD_CHARACTER.search(padded[last - length] + padded[last + 1]):
                return padded[max(0, last - length - 30) : last + 30].strip()
        return None


class Domains:
    """A domain brings all its subdomains.

    RealNews's list is a JSON object instead, which may give a domain the list of its subdomains.
    """

    def __init__(self, path: str, encoding: Encoding = UTF_8) -> None:
        lines = _read(path, "domains", encoding)
        try:
            listed = json.loads("".join(lines)) if lines[0][0] in "{[" else lines
            subdomains = listed if isinstance(listed, dict) else dict.fromkeys(listed)
            self._whole = {_host(d) for d, some in subdomains.items() if not isinstance(some, list)}
            self._hosts = {
                _host(f"{name}.{domain}")
                for domain, some in subdomains.items()
                for name in (some if isinstance(some, list) else ())
            }
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not a JSON list or object of domains: {error}") from None

    def __contains__(self, url: str) -> bool:
        labels = (host := _host(url)).split(".")
        parents = (".".join(labels[start:]) for start in range(len(labels)))
        return host in self._hosts or not self._whole.isdisjoint(parents)


def _host(url: str) -> str:
    return _HOST.findall(url.lower())[0]


def _read(path: str, what: str, encoding: Encoding) -> list[str]:
    file = storage.path_of(path)
    if not file.exists() or file.is_dir():
        raise UserError(f"There is no file {path}. It should list {what}, one a line.")
    if not (listed := list(entries(file, encoding))):
        raise UserError(f"{path} is empty. It should list {what}, one a line.")
    return listed

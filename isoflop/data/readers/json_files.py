"""The objects of a JSON Lines file, or of a JSON document."""

import io
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from etils import epath

from isoflop.data.readers import text_files
from isoflop.data.readers.text_files import Encoding, ReadWarnings
from isoflop.errors import UserError

# JSON that is not JSON Lines is parsed whole, into objects that take up to 25 times its size.
MAX_DOCUMENT_CHARACTERS = 2**26

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_STARTS_A_DOCUMENT = re.compile(r'\s*(\[|\{\s*$|\{\s*"data"\s*:\s*\[\s*(\{|$))')
_STARTS_JSON = re.compile(r'\s*(\[\s*$|(\[\s*)?\{\s*($|"[^"]{0,200}"\s*:))')

Records = Generator[tuple[int, dict[str, Any]], None, None]


def records(file: epath.Path, encoding: Encoding, warnings: ReadWarnings) -> Records:
    """Yields each object with its line or, in a JSON document, its place in the list.

    A document is a list of objects, such a list under "data", or indented objects in a row.

    Raises:
        UserError: if the file has lines, and none is an object.
    """
    lines = text_files.read_lines(file, encoding=encoding)
    filled = itertools.dropwhile(lambda numbered: not numbered[1].strip(), lines)
    if not (first := next(filled, None)):
        return
    start, text = first[0], first[1][:60]
    rest, usable = itertools.chain([first], filled), False
    del first  # It may be a long one.
    for number, value in (_listed if _STARTS_A_DOCUMENT.match(text) else _parsed)(file, rest):
        if isinstance(value, dict):
            usable = True
            yield number, value
        else:
            warnings.add("lines skipped as not a JSON object", file, number)
    if not usable and text.strip() != "[]":
        raise UserError(
            f'{file} has no JSON object, such as {{"text": "…"}}. Line {start} starts {text!r}.'
        )


def starts_json(line: str) -> bool:
    """Whether a file with this first line is JSON, and not text."""
    return bool(_STARTS_JSON.match(line))


def _parsed(file: epath.Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        if len(line) > MAX_DOCUMENT_CHARACTERS:
            raise UserError(
                f"{file}:{number} is over {MAX_DOCUMENT_CHARACTERS:,} characters long, which is "
                "the limit for a line of JSON."
            )
        if line and not line.isspace():
            yield number, _value(line)


def _value(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError):
        return None


def _listed(file: epath.Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    whole = io.StringIO()
    for number, line in lines:
        if whole.tell() + len(line) > MAX_DOCUMENT_CHARACTERS:
            raise UserError(
                f"{file} is a JSON document of over {MAX_DOCUMENT_CHARACTERS:,} characters, which "
                "is the limit. Save it as JSON Lines, with one object a line."
            )
        whole.write("\n" * (1 if whole.tell() else number - 1) + line)
    return enumerate(_items(file, whole.getvalue().rstrip()), start=1)


def _items(file: epath.Path, text: str) -> Iterator[Any]:
    end = 0
    while end < len(text):
        try:
            value, end = _DECODER.raw_decode(text, _SPACE.match(text, end).end())  # type: ignore[union-attr]
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not JSON: {error}.") from None
        inner = value.get("data") if isinstance(value, dict) else None
        if isinstance(inner, list) and all(isinstance(item, dict) for item in inner):
            value = inner
        yield from value if isinstance(value, list) else [value]

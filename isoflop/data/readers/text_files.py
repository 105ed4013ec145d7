"""Opens a file, compressed or not, and reads its lines in one encoding. Nothing is guessed."""

import codecs
import contextlib
import io
import itertools
import json
import lzma
import os
import shlex
from collections.abc import Generator, Iterator, Mapping
from typing import Any, BinaryIO

import xopen
from etils import epath

from isoflop import storage
from isoflop.errors import FailedError, UserError

UTF_8 = "utf-8"
GZIP_MARK = b"\x1f\x8b"
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
MAX_LINE_CHARACTERS = 2**27  # SQuAD 2.0's training set is one line of 42 million.

# The user's ENCODING: one for all files, or one for each of some files and folders.
Encoding = str | dict[str, str]

_HEAD_BYTES = 4096
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1"
_PLACES_NAMED = 3
# Words in a cause that make it a caveat of a score, and the caveat's kind. The first found decides.
_CAVEAT_WORDS = {
    "as empty": "",  # Nothing is lost with an empty document.
    "unlabelled": "unlabelled",
    "skipped": "skipped",
    "stands in": "stand_in",
}


class ReadWarnings:
    """What was skipped or left out while reading: counted by cause, with the first few places.

    A cause's words decide what a score says of it: "skipped" is for rows that cannot be read,
    "unlabelled" for rows left out for having no label, and "stands in" for another split's files.
    """

    def __init__(self) -> None:
        self.causes: dict[str, dict[str, Any]] = {}

    def add(self, cause: str, file: epath.Path, place: int | str | None = None) -> None:
        self.update({cause: {"count": 1, "places": [f"{file}:{place}" if place else str(file)]}})

    def update(self, causes: Mapping[str, Mapping[str, Any]]) -> None:
        """Adds the `causes` of other ReadWarnings, which may have been through JSON."""
        for cause, more in causes.items():
            entry = self.causes.setdefault(cause, {"count": 0, "places": []})
            entry["count"] += more["count"]
            entry["places"] = [*entry["places"], *more["places"]][:_PLACES_NAMED]

    def messages(self) -> list[str]:
        return [
            f"{cause} ({entry['count']:,}): {', '.join(entry['places'])}"
            + (", …" if entry["count"] > _PLACES_NAMED else "")
            for cause, entry in self.causes.items()
        ]

    def totals(self) -> dict[str, int]:
        """The counts of "skipped", "unlabelled" and "stand_in", where there are any."""
        totals: dict[str, int] = {}
        for cause, entry in self.causes.items():
            if kind := next((k for word, k in _CAVEAT_WORDS.items() if word in cause), None):
                totals[kind] = totals.get(kind, 0) + entry["count"]
        return totals

    def losses(self) -> list[str]:
        """The messages on what was skipped, as their causes say."""
        paired = zip(self.causes, self.messages(), strict=True)
        return [message for cause, message in paired if "skipped" in cause]


class UndecodableError(UserError):
    """A file's bytes are not text in the encoding that it is read in."""


class _Nameless(io.BufferedReader):
    """Given a name, xopen goes by it, and fails on a .gz that a browser has unzipped."""

    name = None


@contextlib.contextmanager
def open_bytes(file: epath.Path, stream: BinaryIO | None = None) -> Iterator[io.BufferedReader]:
    """Opens a file, on a disk or in a bucket, and decompresses it if it is gz, bz2, xz or zst.

    A `stream` is read in place of the file, which then only names it. A file that is missing, cut
    short or damaged raises UserError.
    """
    try:
        with (
            _Nameless(stream or file.open("rb")) as stored,  # type: ignore[arg-type]
            xopen.xopen(stored, "rb", threads=0) as plain,
        ):
            if stored.peek(1).startswith(_LFS_POINTER):
                raise UserError(
                    f"{file} is only Git LFS's pointer to the data. Run `git lfs pull` there."
                )
            yield stored if plain is stored else io.BufferedReader(plain)  # type: ignore[arg-type]
    except (UserError, FailedError):
        raise
    except Exception as error:
        # Each of the decompressors that xopen may pick has an error class of its own.
        is_theirs = type(error).__name__ in ("error", "IsalError", "ZstdError")
        if not (is_theirs or isinstance(error, OSError | EOFError | lzma.LZMAError)):
            raise
        raise UserError(f"{file} cannot be read to its end: {error}") from error


def is_compressed(opened: io.BufferedReader) -> bool:
    """Whether `open_bytes` is decompressing this, which makes seeking in it slow."""
    return not isinstance(opened, _Nameless)


def read_lines(
    file: epath.Path,
    stream: BinaryIO | None = None,
    keep_returns: bool = False,
    encoding: Encoding | None = None,
) -> Generator[tuple[int, str], None, None]:
    """Yields each line's number, from 1, and its text without the ending or a byte-order mark.

    Bytes that do not decode raise UserError.

    Args:
        stream: read in place of the file, which then only names it.
        keep_returns: a stray carriage return does not end a line, unless the file has no other
            endings.
        encoding: the user's ENCODING. None is for files that it does not apply to, such as a
            published benchmark's, which must be UTF-8.
    """
    with open_bytes(file, stream) as opened:
        ending = "\n" if keep_returns and _has_line_feeds(opened) else None
        yield from _decoded_lines(opened, file, encoding, ending)


def _decoded_lines(
    opened: io.BufferedReader,
    file: epath.Path,
    encoding: Encoding | None,
    ending: str | None = None,
) -> Iterator[tuple[int, str]]:
    text, number = open_text(opened, file, encoding, ending), 0
    try:
        for number in itertools.count(1):
            if not (line := text.readline(MAX_LINE_CHARACTERS + 1)):
                return
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{file}:{number} is over {MAX_LINE_CHARACTERS:,} characters long, which is "
                    "the limit for a line."
                )
            # Files that were joined have a mark at the start of each.
            line = line.rstrip("\n").lstrip("\ufeff")
            yield number, line
    except UnicodeError as error:
        raise undecodable(error, file, number, encoding) from None


def open_text(
    opened: io.BufferedReader,
    file: epath.Path,
    encoding: Encoding | None,
    ending: str | None = None,
) -> io.TextIOWrapper:
    """The one place where bytes become text. `undecodable` explains the errors of reading it."""
    name, head = encoding_of(file, encoding), opened.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    # Zero bytes are valid UTF-8, so UTF-16 without its mark, and much else, would pass for it.
    if not name.startswith(("utf-16", "utf-32")) and head.count(0) > len(head) / 1000:
        line = head.count(b"\n", 0, head.index(0)) + 1
        raise UserError(
            f"{file}:{line} has zero bytes, so it is not text in {name}. It may be UTF-16, or no "
            f"text at all. {_advice(file, encoding, 'utf-16')}"
        )
    return io.TextIOWrapper(opened, name, "strict", ending)


def undecodable(
    error: UnicodeError, file: epath.Path, line: int, encoding: Encoding | None, exact: bool = False
) -> UserError:
    """The error for bytes that did not decode while `line` was read or, if `exact`, in that row."""
    name, detail = encoding_of(file, encoding), str(error)
    if isinstance(error, UnicodeDecodeError):
        # Text is decoded by the block, so the fault may lie some lines ahead.
        before = error.object[: error.start].decode(
            error.encoding.replace("charmap", name), "ignore"
        )
        line += 0 if exact else before.count("\n") or before.count("\r")
        detail = f"the byte 0x{error.object[error.start]:02x}"
    return UndecodableError(
        f"{file}:{line} is not {name} ({detail}). {_advice(file, encoding, 'cp1252')}"
    )


def encoding_of(file: epath.Path, encoding: Encoding | None) -> str:
    """Of several, it is that of the file or of the nearest folder above it, or else UTF-8."""
    if isinstance(encoding, dict):
        by_path = {_absolute(storage.path_of(path)): name for path, name in encoding.items()}
        whole = _absolute(file)
        encoding = next((by_path[p] for p in (whole, *whole.parents) if p in by_path), None)
    return _python_name(encoding or UTF_8)


def checked_encoding(encoding: Encoding) -> Encoding:
    """With Python's own names for encodings, so that "UTF8" and "utf-8" share a cache."""
    if isinstance(encoding, dict):
        return {path: _python_name(name) for path, name in encoding.items()}
    return _python_name(encoding)


def _absolute(path: epath.Path) -> epath.Path:
    """Links are not followed, since each file of a Hugging Face snapshot is one."""
    return path if storage.is_remote(path) else storage.path_of(os.path.abspath(path))


def _python_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # Unlike `lookup`, this refuses codecs such as base64.
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise UserError(
            f"ENCODING is {encoding!r}, which Python does not know. It knows utf-8, utf-16, "
            "cp1252, shift_jis, gbk, koi8-r and many more."
        ) from None


def _advice(file: epath.Path, encoding: Encoding | None, example: str) -> str:
    if encoding is None:
        return "Save it as UTF-8: ENCODING does not apply to this file."
    alone = shlex.quote(json.dumps({str(file): example}, ensure_ascii=False))
    return (
        f"Save it as UTF-8, or name the encoding of this file or its folder, as in "
        f"--gin.ENCODING={alone}. If all your files in this command have it, "
        f"--gin.ENCODING={example} will do (--encoding={example} for a command without gin)."
    )


def _has_line_feeds(opened: io.BufferedReader) -> bool:
    found = any(b"\n" in block for block in iter(lambda: opened.read(2**16), b""))
    opened.seek(0)
    return found

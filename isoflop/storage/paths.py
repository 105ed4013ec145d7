"""Turns what a user typed into paths, and finds and identifies the files that they name."""

import concurrent.futures
import contextlib
import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from etils import epath

from isoflop.errors import UserError
from isoflop.storage import buckets, files
from isoflop.storage.buckets import SERVICES, BucketPath

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+):/")
_BUCKET = re.compile(rf"({'|'.join(SERVICES)})://[\w.-]+(/|$)")
_HIDDEN = (".", "__MACOSX")
# Smaller files are hashed faster than a remembered digest can be trusted and looked up.
_REMEMBER_DIGEST_FROM = 2**22


def path_of(name: PathLike) -> epath.Path:
    """A local path, or one such as gs://bucket/folder. Nothing is opened yet.

    Raises:
        UserError: for any other scheme, or if the extra for this one is not installed.
    """
    text = os.path.expanduser(name)
    if not _SCHEME.match(text):
        # etils takes a folder such as /s3/ for a scheme, unless it starts with two slashes.
        return epath.Path(re.sub(r"^/(gs|s3|az|hf)(?=/|$)", r"//\1", text))
    if not (found := _BUCKET.match(text)):
        raise UserError(
            f"{text} cannot be opened. A path is a local one, gs://BUCKET/… or s3://BUCKET/…."
        )
    buckets.import_client(found[1])
    return BucketPath(text)


def is_remote(path: epath.Path) -> bool:
    """Whether it is in a bucket, which has no locks, appends or renames."""
    return isinstance(path, BucketPath)


def cache_dir() -> epath.Path:
    """Where token stores, trained vocabularies and compiled programs are kept."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    name = os.environ.get("ISOFLOP_CACHE_DIR") or f"{shared}/isoflop"
    if _SCHEME.match(name):
        raise UserError(f"The cache must be a local or mounted folder, and is {name}.")
    return path_of(name)


def matching(pattern: str) -> list[epath.Path]:
    """The files and folders that a path or a glob names, in order."""
    path = path_of(pattern)
    if path.exists():
        return [path]
    if not is_remote(path):
        return [path_of(name) for name in sorted(glob.glob(str(path), recursive=True))]
    found = path_of(f"{path.scheme}://{path.bucket}").glob(path.key)
    # As on a disk, a wildcard does not match what is hidden.
    visible = (one for one in found if not _is_hidden({*one.parts} - {*path.parts}))
    return sorted(visible, key=str)


def files_under(folder: epath.Path) -> Iterator[epath.Path]:
    """The files at any depth that are not hidden, in order."""
    if is_remote(folder):
        depth = len(folder.parts)
        yield from sorted(file for file in folder.objects() if not _is_hidden(file.parts[depth:]))
        return
    for entry in sorted(folder.iterdir()):
        if not _is_hidden([entry.name]):
            yield from files_under(entry) if entry.is_dir() else [entry]


def for_each_path(function: Callable[[epath.Path], T], paths: Sequence[epath.Path]) -> list[T]:
    """Like `map`. In a bucket each call waits for a server, so several are made at once."""
    if not any(map(is_remote, paths)):
        return list(map(function, paths))
    with concurrent.futures.ThreadPoolExecutor(buckets.REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, paths))


def digest(file: epath.Path) -> str:
    """A hash that changes with the content.

    A large local file's is remembered until the file is touched. An object's comes from the
    service's own checksums, so nothing is downloaded.
    """
    if is_remote(file):
        return hashlib.sha256(buckets.content_tag(file.info()).encode()).hexdigest()
    memo = None
    if (stat := os.stat(file)).st_size >= _REMEMBER_DIGEST_FROM:
        state = (os.path.realpath(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        memo = cache_dir() / "digests" / hashlib.sha256(repr(state).encode()).hexdigest()
        if os.path.exists(memo):
            return memo.read_text()
    with file.open("rb") as stored:
        content = hashlib.file_digest(stored, "sha256").hexdigest()
    if memo:
        with contextlib.suppress(OSError):  # A cache that is read-only may have all that is needed.
            files.write_atomically(memo, content)
    return content


def _is_hidden(names: Sequence[str] | set[str]) -> bool:
    return any(name.startswith(_HIDDEN) for name in names)

"""Files that survive a kill: atomic writes, locks, versioned JSON and the cache folder."""

import contextlib
import errno
import json
import logging
import os
import pathlib
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from isoflop.errors import DamagedError, UserError

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
LOCK_NAME = ".lock"


def path_of(name: PathLike) -> epath.Path:
    return epath.Path(os.path.expanduser(name))


def cache_dir() -> epath.Path:
    """Where token stores, trained vocabularies and compiled programs are kept."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return path_of(os.environ.get("ISOFLOP_CACHE_DIR") or f"{shared}/isoflop")


def write_atomically(path: epath.Path, content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def replacing(file: epath.Path) -> Iterator[epath.Path]:
    """Gives a file to write, which takes the place of `file` only if all goes well."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial(file)
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _partial(path: epath.Path) -> epath.Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def is_remote(path: epath.Path) -> bool:
    """An object store has no locks, no appends, and no renaming of folders in one step."""
    return "://" in str(path)


def append(file: epath.Path, content: bytes) -> None:
    if is_remote(file):
        file.write_bytes((file.read_bytes() if file.exists() else b"") + content)
    else:
        with file.open("ab") as opened:
            opened.write(content)


def require_room(folder: epath.Path, size: int) -> None:
    """Fails as writing would, but before the disk is filled for everyone."""
    if is_remote(folder):
        return
    folder.mkdir(parents=True, exist_ok=True)
    if (disk := shutil.disk_usage(folder)).total and disk.free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def remove_atomically(folder: epath.Path) -> None:
    """A kill leaves the folder whole or gone, and perhaps a partial one under another name."""
    (folder if is_remote(folder) else folder.rename(_partial(folder))).rmtree()


def link_or_copy(source: epath.Path, target: epath.Path) -> None:
    """For files that never change. A hard link takes neither time nor space."""
    try:
        os.link(source, target)
    except OSError:
        source.copy(target)


def write_json(path: epath.Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_versioned(path: epath.Path, newest: int) -> dict[str, Any]:
    """Reads a JSON object, refusing one whose `format_version` this release does not know."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is damaged or is not isoflop's ({error!r}).") from error
    check_version(path, version, newest)
    return content


def check_version(path: epath.Path, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this isoflop reads up to {newest}. "
            "Upgrade isoflop."
        )


def build_once(folder: epath.Path, build: Callable[[epath.Path], None]) -> epath.Path:
    """Has `build` fill `folder` unless it exists. It appears whole or not at all.

    Of several processes that ask at once, one builds and the others wait.
    """
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_name(f".{folder.name}{LOCK_NAME}"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        logger.info("Waiting for another process to finish %s", folder)
        lock.acquire()
    partial = folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}")
    try:
        if not folder.exists():
            partial.rmtree(missing_ok=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    finally:
        partial.rmtree(missing_ok=True)
        lock.release()
    return folder


@contextlib.contextmanager
def new_folder(folder: epath.Path) -> Iterator[epath.Path]:
    """Gives a place to write, which becomes `folder` if all goes well and is otherwise removed."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} exists, and was left as it is. Choose another --output.")
    folder = folder.resolve()
    partial = _partial(folder)
    partial.mkdir(parents=True)
    try:
        yield partial
        if folder.exists():
            folder.rmdir()
        partial.rename(folder)
    finally:
        partial.rmtree(missing_ok=True)


@contextlib.contextmanager
def sole_writer(folder: epath.Path) -> Iterator[None]:
    """Creates `folder` and refuses it if another process is writing there."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder to write to.")
    folder.mkdir(parents=True, exist_ok=True)
    if is_remote(folder):
        yield
        return
    lock = filelock.FileLock(pathlib.Path(folder) / LOCK_NAME)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(
            f"Another process is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()

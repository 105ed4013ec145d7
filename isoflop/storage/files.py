"""Single files that appear whole or not at all, and JSON that carries its format's version."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from isoflop.errors import DamagedError, UserError
from isoflop.storage.buckets import BucketPath

PARTIAL_SUFFIX = ".partial"


def write_atomically(path: epath.Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    # An object appears only once all of it is uploaded.
    with contextlib.nullcontext(path) if isinstance(path, BucketPath) else replacing(path) as file:
        file.write_bytes(data)


@contextlib.contextmanager
def replacing(file: epath.Path) -> Iterator[epath.Path]:
    """Gives a local file to write, which takes the place of `file` only if all goes well."""
    if isinstance(file, BucketPath):
        with tempfile.TemporaryDirectory() as folder:
            yield (staged := epath.Path(folder) / file.name)
            copy_file(staged, file)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(file)
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def partial_name(path: epath.Path) -> epath.Path:
    """A hidden path beside this one, which no other process will choose."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def append(file: epath.Path, content: bytes) -> None:
    """In a bucket this writes the whole object again, so call it seldom."""
    if isinstance(file, BucketPath):
        file.write_bytes((file.read_bytes() if file.exists() else b"") + content)
    else:
        with file.open("ab") as opened:
            opened.write(content)


def copy_file(source: epath.Path, target: epath.Path, link: bool = False) -> None:
    """Between any two places. `link` allows a hard link, for files that never change."""
    target.parent.mkdir(parents=True, exist_ok=True)
    match source, target:
        case BucketPath(), BucketPath() if source.scheme == target.scheme:
            with target.request() as client:
                client.cp_file(str(source), str(target))
        case BucketPath(), BucketPath():
            with replacing(target) as staged:
                copy_file(source, staged)
        case BucketPath(), _:
            with source.request() as client:
                client.get_file(str(source), str(target))
        case _, BucketPath():
            with target.request() as client:
                client.put_file(str(source), str(target))
        case _ if link:
            try:
                os.link(source, target)
            except OSError:
                shutil.copyfile(source, target)
        case _:
            shutil.copyfile(source, target)


def require_room(folder: epath.Path, size: int) -> None:
    """Fails as writing would, but before the disk is filled for everyone."""
    if isinstance(folder, BucketPath):
        return
    folder.mkdir(parents=True, exist_ok=True)
    if (disk := shutil.disk_usage(folder)).total and disk.free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def require_writable(path: epath.Path) -> None:
    """Writes and deletes an empty object under `path`, if that is in a bucket.

    Raises:
        UserError: if the bucket does not exist, or the credentials do not allow it.
    """
    if not isinstance(path, BucketPath):
        return
    probe = partial_name(path / "probe")
    try:
        with path.request() as client:
            client.pipe_file(str(probe), b"")
            client.rm_file(str(probe))
    except FileNotFoundError:
        raise UserError(
            f"There is no bucket {path.scheme}://{path.bucket}. isoflop does not create one."
        ) from None


def write_json(path: epath.Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, as_json(content))


def as_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def read_versioned(path: epath.Path, newest: int) -> dict[str, Any]:
    """Reads a JSON object, refusing one whose `format_version` this release does not know."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except UserError:  # No access, which says nothing of the file.
        raise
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

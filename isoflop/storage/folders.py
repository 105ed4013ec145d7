"""Folders that appear whole or not at all.

On a disk a folder is written under another name and renamed. A bucket cannot do that, so there a
folder holds `.unfinished` while it is written, and the file that its readers look for comes last.
`.unfinished/upload` lists the files, so that a repeat deletes only those of the attempt before it.
"""

import concurrent.futures
import contextlib
import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator

import filelock
from etils import epath

from isoflop.errors import AccessError, FailedError, UserError, disk_is_full
from isoflop.storage import buckets, files
from isoflop.storage.locks import LOCK_NAME, require_lock_or_absent
from isoflop.storage.paths import cache_dir, for_each_path, is_remote

logger = logging.getLogger(__name__)

UNFINISHED_NAME = ".unfinished"
COMMIT_NAME = "commit_success.txt"  # Orbax's mark of a whole checkpoint.

# What readers take to mean that the rest is there: Orbax's, a store's, Transformers' and T5X's.
_WRITTEN_LAST = (COMMIT_NAME, "manifest.json", "config.json", "checkpoint")
_UPLOADING = f"{UNFINISHED_NAME}/upload"


def build_once(folder: epath.Path, build: Callable[[epath.Path], None]) -> epath.Path:
    """Has `build` fill the local `folder` unless it exists.

    Of several processes that ask at once, one builds and the others wait.
    """
    if is_written(folder):
        return folder
    try:
        return _build(folder, build)
    except OSError as error:
        if not folder.is_relative_to(cache := cache_dir()):
            raise
        advice = "or set ISOFLOP_CACHE_DIR to another folder. The same command resumes."
        if disk_is_full(error):
            raise FailedError(
                f"the disk is full, and the cache is on it, in {cache}. Make room, {advice}"
            ) from error
        failed = epath.Path(str(error.filename))
        if error.errno and (failed.is_relative_to(cache) or cache.is_relative_to(failed)):
            raise AccessError(
                f"the cache {cache} cannot be written ({error.strerror}). Change its rights, "
                + advice
            ) from error
        raise


def _build(folder: epath.Path, build: Callable[[epath.Path], None]) -> epath.Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    require_lock_or_absent(file := folder.with_name(f".{folder.name}{LOCK_NAME}"))
    lock = filelock.FileLock(file)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        logger.info("Waiting for another process to finish %s", folder)
        lock.acquire()
    partial = folder.with_name(f".{folder.name}{files.PARTIAL_SUFFIX}")
    try:
        if not is_written(folder):  # Renaming replaces an empty one.
            partial.rmtree(missing_ok=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    finally:
        partial.rmtree(missing_ok=True)
        lock.release()
    return folder


def copy_once(source: epath.Path, target: epath.Path, link: bool = False) -> epath.Path:
    """Copies a folder between any two places, unless `target` exists. `link` allows hard links."""
    if not is_remote(target):
        return build_once(target, lambda partial: _copy_files(source, partial, link))
    if not is_written(target):
        _delete_listed(target)
        _mark_unfinished(target, _names_in(source))
        _copy_files(source, target)
        (target / _UPLOADING).unlink()
    return target


def local_copy(path: epath.Path) -> epath.Path:
    """The file or folder itself if it is local, or else its download, which the cache keeps."""
    if not is_remote(path):
        return path
    objects = path.objects() if (is_folder := path.is_dir()) else {path: path.info()}
    contents = [(str(file), buckets.content_tag(objects[file])) for file in sorted(objects)]
    key = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    def download(folder: epath.Path) -> None:
        size = sum(info["size"] for info in objects.values())
        logger.info("Downloading %s (%s MB)", path, f"{size / 1e6:,.1f}")
        files.require_room(folder, size)
        (_copy_files if is_folder else files.copy_file)(path, folder / path.name)

    return build_once(cache_dir() / "downloads" / key, download) / path.name


@contextlib.contextmanager
def new_folder(folder: epath.Path) -> Iterator[epath.Path]:
    """Gives a local place to write, which becomes `folder` if all goes well."""
    taken = UserError(f"{folder} exists, and was left as it is. Choose another --output.")
    if is_written(folder):
        raise taken
    if is_remote(folder):
        cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(files.PARTIAL_SUFFIX, ".", cache_dir()) as staged:
            yield epath.Path(staged)
            if is_written(folder):
                raise taken
            copy_once(epath.Path(staged), folder)
        return
    folder = folder.resolve()
    partial = files.partial_name(folder)
    partial.mkdir(parents=True)
    try:
        yield partial
        if folder.exists():
            folder.rmdir()
        partial.rename(folder)
    finally:
        partial.rmtree(missing_ok=True)


def move_folder(source: epath.Path, target: epath.Path) -> None:
    """Replaces `target`. Both are on one disk, or in one bucket."""
    target.rmtree(missing_ok=True)
    if is_remote(source):
        copy_once(source, target)
        remove_atomically(source)
    else:
        source.rename(target)


def remove_atomically(folder: epath.Path) -> None:
    """After a kill, readers find the folder whole or not at all. Some of its files may be left."""
    if is_remote(folder):
        _mark_unfinished(folder, _names_in(folder))
        _delete_listed(folder)
        folder.rmtree()
    else:
        folder.rename(files.partial_name(folder)).rmtree()


def is_written(folder: epath.Path) -> bool:
    """False if it is absent, empty, or an upload that was cut off."""
    if is_remote(folder) and (folder / _UPLOADING).exists():
        return False
    return folder.exists() and not (folder.is_dir() and not any(folder.iterdir()))


def _mark_unfinished(folder: epath.Path, names: Iterable[str]) -> None:
    (folder / _UPLOADING).write_text(json.dumps(sorted({*names} - {_UPLOADING})))


def _delete_listed(folder: epath.Path) -> None:
    mark = folder / _UPLOADING
    stale = {folder / name for name in json.loads(mark.read_bytes())} if mark.exists() else set()
    marks = {file for file in stale if file.name in _WRITTEN_LAST}
    for group in (marks, stale - marks):
        for_each_path(lambda file: file.unlink(missing_ok=True), list(group))


def _names_in(folder: epath.Path) -> list[str]:
    """Each file's path from `folder`."""
    if is_remote(folder):
        found = list(folder.objects())
    else:
        found = [root / name for root, _, names in folder.walk() for name in names]
    return ["/".join(file.parts[len(folder.parts) :]) for file in found]


def _copy_files(source: epath.Path, target: epath.Path, link: bool = False) -> None:
    def copy(name: str) -> None:
        files.copy_file(source / name, target / name, link)

    found = _names_in(source)
    last = [name for name in found if (source / name).name in _WRITTEN_LAST]
    with concurrent.futures.ThreadPoolExecutor(buckets.REQUESTS_AT_ONCE) as pool:
        list(pool.map(copy, {*found} - {*last}))
    for name in sorted(last, key=lambda name: -name.count("/")):
        copy(name)

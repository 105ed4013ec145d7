"""One writer for a folder.

On a disk a second process is refused. A bucket has no lock that ends with its holder, and a
preempted run must be able to resume at once. So there the newest process takes the folder over,
and the one before it stops when it next comes to write.
"""

import contextlib
import pathlib
import re
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from isoflop.errors import FailedError, UserError
from isoflop.storage import outputs
from isoflop.storage.paths import is_remote

LOCK_NAME = ".lock"
_TOKEN = re.compile(rb"([0-9a-f]{32})?")  # On a disk the file is empty.

# This process's locks in buckets, each with what it wrote there.
_held: dict[epath.Path, bytes] = {}


@contextlib.contextmanager
def sole_writer(folder: epath.Path) -> Iterator[None]:
    """Creates `folder`, and makes this process its one writer."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Name a folder to write to.")
    require_lock_or_absent(folder / LOCK_NAME)
    folder.mkdir(parents=True, exist_ok=True)
    with (_taken_over if is_remote(folder) else _locked)(folder):
        yield


def require_lock_or_absent(file: epath.Path) -> None:
    """Taking a lock may empty its file, so one that holds anything else is refused."""
    if file.is_dir() or not _TOKEN.fullmatch(_holder(file) or b""):
        outputs.refuse([file])


def require_sole_writer() -> None:
    """Raises if another process has taken over a folder that this one holds."""
    for lock, token in list(_held.items()):
        if _holder(lock) != token and lock in _held:
            raise FailedError(
                f"Another process has taken over {lock.parent}, and goes on in place of this one."
            )


@contextlib.contextmanager
def _locked(folder: epath.Path) -> Iterator[None]:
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


@contextlib.contextmanager
def _taken_over(folder: epath.Path) -> Iterator[None]:
    require_sole_writer()
    lock, token = folder / LOCK_NAME, uuid.uuid4().hex.encode()
    before, refused = _holder(lock), False
    lock.write_bytes(token)
    _held[lock] = token
    try:
        yield
    except UserError:
        refused = True
        raise
    finally:
        del _held[lock]
        with contextlib.suppress(UserError, FailedError):  # They would hide why the work ended.
            if _holder(lock) == token:
                # A command that was a mistake must not stop the run that was there.
                lock.write_bytes(before) if refused and before else lock.unlink()


def _holder(lock: epath.Path) -> bytes | None:
    try:
        return lock.read_bytes()
    except FileNotFoundError:
        return None

"""Paths in Google Cloud Storage and S3, opened through fsspec."""

import concurrent.futures
import contextlib
import functools
import importlib
import io
import os
import pathlib
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Self

from etils.epath import gpath, stat_utils

from isoflop.errors import AccessError, FailedError, UserError, disk_is_full, require_extra


class Service(NamedTuple):
    module: str
    client: str
    extra: str
    how_to_sign_in: str


SERVICES = {
    "gs": Service(
        "gcsfs",
        # Not gcsfs's default, which asks a second API for the bucket's kind and acts on that.
        "GCSFileSystem",
        "gcs",
        "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    ),
    "s3": Service(
        "s3fs",
        "S3FileSystem",
        "s3",
        "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    ),
}
REQUESTS_AT_ONCE = 16

_PRODUCT_NAME = pathlib.Path("/sys/class/dmi/id/product_name")
# Each client has its own exceptions for a refusal, and some have only words.
_REFUSAL = re.compile(
    r"PermissionError|PERMISSION_DENIED|UNAUTHENTICATED|Forbidden|, 40[13]$|ProfileNotFound"
    r"|(?i:credential|expired)"
)


def avoid_metadata_server() -> None:
    """Keeps Google's libraries from asking the cloud's metadata address, except on Google Cloud.

    There the address is the machine's own, and the source of its credentials.
    """
    if not (os.access(_PRODUCT_NAME, os.R_OK) and _PRODUCT_NAME.read_text().startswith("Google")):
        os.environ.setdefault("NO_GCE_CHECK", "true")


def import_client(scheme: str) -> None:
    """Raises a UserError with the install command if the extra for `scheme` is missing."""
    avoid_metadata_server()
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")
    require_extra(SERVICES[scheme].module, SERVICES[scheme].extra)


@functools.cache
def file_system(scheme: str) -> Any:
    """The fsspec client for "gs" or "s3"."""
    import_client(scheme)
    service = SERVICES[scheme]
    client = getattr(importlib.import_module(f"{service.module}.core"), service.client)
    # No listing is remembered, because Orbax and other hosts write to the same folders.
    return client(use_listings_cache=False, skip_instance_cache=True)


class BucketPath(gpath.PosixGPath):
    """An `epath.Path`, as Orbax needs, whose every operation is a call to fsspec.

    etils' own paths go through TensorFlow where it is installed, remember listings, take a
    failed request for a missing file, and create a bucket in `mkdir`.

    A folder exists while it holds an object. Nothing can be renamed.
    """

    _backend = None

    @property
    def scheme(self) -> str:
        return self.parts[1]

    @property
    def bucket(self) -> str:
        return self.parts[2]

    @property
    def key(self) -> str:
        return "/".join(self.parts[3:])

    @contextlib.contextmanager
    def request(self) -> Iterator[Any]:
        """Gives the client. Any failure but a missing file becomes a message of one line."""
        try:
            yield file_system(self.scheme)
        except (FileNotFoundError, UserError, FailedError):
            raise
        except Exception as error:
            if disk_is_full(error):
                raise
            reason = " ".join(str(error).partition(" [")[0].split())[:200].rstrip(".")
            if _REFUSAL.search(f"{type(error).__name__} {error}"):
                raise AccessError(
                    f"There is no access to {self} ({reason}). "
                    f"{SERVICES[self.scheme].how_to_sign_in}, for an account that may use it."
                ) from error
            raise FailedError(
                f"{self} could not be reached ({reason or type(error).__name__}). The same "
                "command resumes."
            ) from error

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def stat(self) -> stat_utils.StatResult:
        info = self.info()
        changed = info.get("mtime") or info.get("LastModified")
        return stat_utils.StatResult(
            is_directory=info["type"] == "directory",
            length=info["size"],
            mtime=int(changed.timestamp()) if changed else 0,
            owner=None,
            group=None,
            mode=None,
        )

    def info(self) -> dict[str, Any]:
        with self.request() as client:
            return client.info(str(self))

    def iterdir(self) -> Iterator[Self]:
        names = []
        with contextlib.suppress(FileNotFoundError), self.request() as client:
            names = client.ls(str(self), detail=False)
        return iter(sorted({*map(self._named, names)} - {self}))

    def glob(self, pattern: str) -> Iterator[Self]:
        with self.request() as client:
            return iter(sorted({*map(self._named, client.glob(f"{self}/{pattern}"))} - {self}))

    def objects(self) -> dict[Self, dict[str, Any]]:
        """Every file under this folder with its `info`, from one listing."""
        # Consoles and TensorFlow stand an empty object whose name ends in a slash for a folder.
        return {
            self._named(name): info
            for name, info in self._listing().items()
            if info["type"] == "file" and not name.endswith("/")
        }

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        with self.request() as client:
            opened = client.open(str(self), mode, **options)
        return io.BufferedReader(_Download(self, opened)) if mode == "rb" else opened

    def read_bytes(self) -> bytes:
        with self.request() as client:
            return client.cat_file(str(self))

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def write_bytes(self, data: bytes) -> int:
        with self.request() as client:
            client.pipe_file(str(self), data)
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        return self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        pass

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(*[FileNotFoundError] * missing_ok), self.request() as client:
            client.rm_file(str(self))

    def rmtree(self, missing_ok: bool = False) -> None:
        def remove(name: str) -> None:  # fsspec's own `rm` would read a name as a glob.
            with contextlib.suppress(FileNotFoundError), self.request() as client:
                client.rm_file(name)

        names = self._listing()
        if not (names or missing_ok):
            raise FileNotFoundError(str(self))
        with concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(remove, names))

    def _listing(self) -> dict[str, dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self.request() as client:
            return client.find(str(self), detail=True)
        return {}

    def _kind(self) -> str | None:
        try:
            return self.info()["type"]
        except FileNotFoundError:
            return None

    def _named(self, name: str) -> Self:
        return type(self)(f"{self.scheme}://{name}")


class _Download(io.RawIOBase):
    """A failed request is reported as one. Readers would take it for a file that is cut short."""

    def __init__(self, path: BucketPath, opened: IO[bytes]) -> None:
        self._path, self._opened = path, opened

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._path.request():
            data = self._opened.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._opened.seek(offset, whence)

    def close(self) -> None:
        self._opened.close()
        super().close()


def content_tag(info: dict[str, Any]) -> str:
    """What the service knows of an object's content. It changes whenever that does."""
    return repr([info.get(name) for name in ("size", "md5Hash", "crc32c", "ETag")])

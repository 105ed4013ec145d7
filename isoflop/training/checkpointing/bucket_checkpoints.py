"""What Orbax needs to keep checkpoints in a bucket.

Each host writes and reads its own shards through TensorStore, which has a client of its own.
"""

import functools
import uuid
from typing import Any

import orbax.checkpoint as ocp
import tensorstore
from etils import epath
from orbax.checkpoint._src.serialization import tensorstore_utils

from isoflop import storage
from isoflop.errors import UserError

_S3 = "s3://"
_PLACEHOLDER = "/isoflop-s3/"
_CREDENTIALS = {  # botocore's names for where they came from, and TensorStore's.
    "env": "environment",
    "shared-credentials-file": "profile",
    "config-file": "profile",
    "iam-role": "imds",
    "container-role": "ecs",
}


def atomicity(folder: epath.Path) -> ocp.options.AtomicityOptions:
    """On a disk a checkpoint is renamed once it is whole. In a bucket it is marked instead."""
    modes = ocp.options.AtomicityMode
    return ocp.options.AtomicityOptions(
        modes.COMMIT_FILE if storage.is_remote(folder) else modes.ATOMIC_RENAME
    )


def require_writable(run_folder: epath.Path) -> None:
    """Writes through fsspec and TensorStore, so that missing credentials show before training."""
    # Orbax hands TensorStore the folder as a URL.
    if storage.is_remote(run_folder) and (marks := {*"#?%"} & {*str(run_folder)}):
        raise UserError(
            f"{run_folder} cannot hold checkpoints. Leave {min(marks)} out of its name."
        )
    storage.require_writable(run_folder)
    if storage.is_remote(run_folder):
        enable_s3()
        name = f".{uuid.uuid4().hex}{storage.PARTIAL_SUFFIX}"
        with run_folder.request():
            spec = tensorstore_utils.build_kvstore_tspec(str(run_folder), name, use_ocdbt=False)
            tensorstore.KvStore.open(spec).result().write(b"", b"probe").result()
        (run_folder / name).unlink()


@functools.cache
def enable_s3() -> None:
    """Lets Orbax use s3:// paths. TensorStore has the driver, but Orbax knows only gs://.

    Orbax builds its TensorStore spec for a placeholder folder, which is then rewritten for S3.
    """
    describe = tensorstore_utils.build_kvstore_tspec

    @functools.wraps(describe)
    def with_s3(directory: str, *arguments: Any, **options: Any) -> Any:
        if not directory.startswith(_S3):
            return describe(directory, *arguments, **options)
        return _on_s3(describe(_PLACEHOLDER + directory.removeprefix(_S3), *arguments, **options))

    tensorstore_utils.build_kvstore_tspec = with_s3


def _on_s3(spec: Any) -> Any:
    if isinstance(spec, list):
        return list(map(_on_s3, spec))
    if not isinstance(spec, dict):
        return spec
    if spec.get("driver") == "file" and spec["path"].startswith(_PLACEHOLDER):
        bucket, _, key = spec["path"].removeprefix(_PLACEHOLDER).partition("/")
        return {"driver": "s3", "bucket": bucket, "path": key, **_s3_access(bucket)}
    return {name: _on_s3(part) for name, part in spec.items()}


def _s3_access(bucket: str) -> dict[str, Any]:
    """The server and the source of credentials that fsspec uses, as TensorStore names them."""
    with storage.path_of(_S3 + bucket).request() as client:
        server = client.s3.meta
        access = {"aws_credentials": {"type": "anonymous" if client.anon else _credentials_type()}}
    if server.endpoint_url.endswith(".amazonaws.com"):  # There TensorStore finds the region.
        return access
    return access | {"endpoint": server.endpoint_url, "aws_region": server.region_name}


@functools.cache
def _credentials_type() -> str:
    """Left to search for itself, TensorStore logs an error for each place that has none."""
    import botocore.session

    found = botocore.session.get_session().get_credentials()
    return _CREDENTIALS.get(found.method if found else "", "default")

"""Files on a disk or in a bucket: opening a path, writing that survives a kill, and locks."""

from isoflop.storage.buckets import avoid_metadata_server
from isoflop.storage.files import (
    PARTIAL_SUFFIX,
    append,
    check_version,
    copy_file,
    read_versioned,
    replacing,
    require_room,
    require_writable,
    write_atomically,
    write_json,
)
from isoflop.storage.folders import (
    COMMIT_NAME,
    UNFINISHED_NAME,
    build_once,
    copy_once,
    local_copy,
    move_folder,
    new_folder,
    remove_atomically,
)
from isoflop.storage.locks import require_sole_writer, sole_writer
from isoflop.storage.paths import (
    PathLike,
    cache_dir,
    digest,
    files_under,
    for_each_path,
    is_remote,
    matching,
    path_of,
)

__all__ = [
    "COMMIT_NAME",
    "PARTIAL_SUFFIX",
    "UNFINISHED_NAME",
    "PathLike",
    "append",
    "avoid_metadata_server",
    "build_once",
    "cache_dir",
    "check_version",
    "copy_file",
    "copy_once",
    "digest",
    "files_under",
    "for_each_path",
    "is_remote",
    "local_copy",
    "matching",
    "move_folder",
    "new_folder",
    "path_of",
    "read_versioned",
    "remove_atomically",
    "replacing",
    "require_room",
    "require_sole_writer",
    "require_writable",
    "sole_writer",
    "write_atomically",
    "write_json",
]

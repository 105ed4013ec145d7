"""Data sets on the Hugging Face Hub. Only a name that starts with hf:// reaches the network."""

import functools
import logging
import re
from collections.abc import Sequence

from etils import epath

from isoflop import storage
from isoflop.data.readers import data_folders, folder_metadata
from isoflop.errors import UserError

logger = logging.getLogger(__name__)

_NAME = re.compile(
    r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<inside>.+?))?/?"
)


def is_name(name: str) -> bool:
    return name.startswith("hf:/")


def path_of(name: str) -> epath.Path:
    """Like `storage.path_of`, but hf://datasets/OWNER/NAME[@REVISION][/INSIDE] is fetched first.

    INSIDE is a config, a folder, a file or a glob, and only its files are fetched. They are kept
    in Hugging Face's own cache, which serves when there is no network.
    """
    return _fetched(name) if is_name(name) else storage.path_of(name)


@functools.cache
def _fetched(name: str) -> epath.Path:
    if not (found := _NAME.fullmatch(name)) or ".." in name.split("/"):
        raise UserError(
            f"{name} is not the name of a data set on the Hub, which is hf://datasets/OWNER/NAME, "
            "perhaps with @REVISION and /CONFIG after it."
        )
    download = functools.partial(_download, name, found["repository"], found["revision"])
    inside = found["inside"]
    configs, default = folder_metadata.configs_in(download([folder_metadata.README_NAME]))
    if configs and not inside and default is None:
        raise data_folders.several_configs(name.rstrip("/"), configs)
    if (config := inside or default) in configs:
        wanted = [glob for globs in configs[config].values() for glob in globs]
    else:
        wanted = [inside, f"{inside}/*"] if inside else ["*"]
    logger.info("Fetching %s", name)
    # The Hub's patterns are fnmatch's, in which a star also matches slashes.
    patterns = [glob.removeprefix("./").replace("**/", "*") for glob in wanted]
    snapshot = download([folder_metadata.README_NAME, "dataset_infos.json", *patterns])
    path = snapshot / inside if inside else snapshot
    if not (data_folders.is_folder(path) or storage.matching(str(path))):
        known = f" Its configs are {', '.join(configs)}." * bool(configs)
        raise UserError(f"{found['repository']} has no config or file {inside!r}.{known}")
    return path


def _download(
    name: str, repository: str, revision: str | None, patterns: Sequence[str]
) -> epath.Path:
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns=list(patterns)
        )
    except Exception as error:  # Its own errors, the system's, and those of its HTTP client.
        reason = " ".join(str(error).split())
        raise UserError(
            f"{name} cannot be fetched: {reason} A gated data set needs `hf auth login`."
        ) from error
    return storage.path_of(str(folder))

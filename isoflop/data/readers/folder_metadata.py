"""What Hugging Face's libraries and TFDS write about a data set: its configs and label names."""

import json
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from isoflop.data.readers import arrow_files, documents, text_files, tf_examples
from isoflop.errors import UserError

README_NAME = "README.md"

LabelNames = dict[str, tuple[str, ...]]
# For each config, the globs of each split's files.
Configs = dict[str, dict[str, list[str]]]

_FRONT_MATTER = re.compile(r"\A\s*---\s*\n(.*?)\n---", re.DOTALL)


def configs_in(folder: epath.Path) -> tuple[Configs, str | None]:
    """The configs that the folder's README lists, and which is the default.

    A config that names a folder and no splits has its globs under the split "".
    """
    configs: Configs = {}
    default = None
    for config in _listed(_card(folder).get("configs")):
        name, files = str(config.get("config_name", "default")), config.get("data_files") or "**"
        if isinstance(files, dict) and "split" not in files:
            files = [{"split": split, "path": path} for split, path in files.items()]
        root, configs[name] = f"{config.get('data_dir') or ''}/".lstrip("/"), {}
        for entry in files if isinstance(files, list) else [files]:
            listed = entry if isinstance(entry, dict) else {"path": entry}
            split, paths = listed.get("split", ""), listed.get("path")
            globs = [f"{root}{path}" for path in (paths if isinstance(paths, list) else [paths])]
            configs[name].setdefault(str(split), []).extend(globs)
        default = name if config.get("default") or name == "default" else default
    return configs, next(iter(configs)) if len(configs) == 1 else default


def saved_splits(folder: epath.Path) -> dict[str, list[str]] | None:
    """The globs of each split's files, if `save_to_disk` wrote a data set with splits here."""
    splits = _json(folder / "dataset_dict.json").get("splits", ())
    return {split: [f"{split}/*.arrow"] for split in splits} or None


def label_names(file: epath.Path, root: epath.Path, config: str | None) -> LabelNames:
    """The names of the numbered classes in each column of `file`, a table under `root`."""
    if documents.suffix(file) in tf_examples.SUFFIXES:
        return _tfds_names(file.parent)
    in_schema = {}
    if documents.suffix(file) in arrow_files.SUFFIXES:
        stored = (arrow_files.schema_of(file).metadata or {}).get(b"huggingface", b"{}")
        in_schema = _parsed(stored, file).get("info", {})
    cards = _listed(_card(root).get("dataset_info"))
    infos = _json(root / "dataset_infos.json")
    for info in (
        in_schema,
        _json(file.parent / "dataset_info.json"),
        _of_config({one.get("config_name", "default"): one for one in cards}, config),
        _of_config(infos, config),
    ):
        features = info.get("features") or {}
        if isinstance(features, list):
            features = {one.get("name"): one for one in _listed(features)}
        if found := {str(k): names for k, one in features.items() if (names := _names(one))}:
            return found
    return {}


def _of_config(infos: Mapping[str, Any], config: str | None) -> Mapping[str, Any]:
    only = next(iter(infos.values())) if len(infos) == 1 else {}
    return infos.get(config or "default", only)


def _names(feature: Any) -> tuple[str, ...]:
    """Of a ClassLabel, or of a list of them, as JSON or YAML spell it."""
    if isinstance(feature, list):
        return _names(feature[0]) if len(feature) == 1 else ()
    if not isinstance(feature, dict):
        return ()
    if isinstance(names := feature.get("names"), dict):
        return tuple(str(names[number]) for number in sorted(names, key=int))
    if isinstance(names, list):
        return tuple(map(str, names))
    inner = (
        _names(feature.get(k)) for k in ("class_label", "dtype", "feature", "sequence", "list")
    )
    return next(filter(None, inner), ())


def _tfds_names(folder: epath.Path) -> LabelNames:
    found = {}
    for name in tf_examples.tfds_features(folder):
        if (file := folder / f"{name.replace('/', '-')}.labels.txt").exists():
            found[name] = tuple(line for _, line in text_files.read_lines(file) if line)
    return found


def _card(folder: epath.Path) -> Mapping[str, Any]:
    """The YAML at the top of the README. Every scalar stays text, so a class "no" is not False."""
    if not (file := folder / README_NAME).exists():
        return {}
    # The prose under it is never used, so its encoding does not matter.
    text = file.read_bytes().decode("utf-8-sig", "replace").replace("\r\n", "\n")
    if not (found := _FRONT_MATTER.match(text)):
        return {}
    import yaml

    try:
        card = yaml.load(found[1], yaml.BaseLoader)
    except yaml.YAMLError as error:
        if not re.search(r"(?m)^(configs|dataset_info):", found[1]):
            return {}
        raise UserError(f"The YAML at the top of {file} cannot be read: {error}") from None
    for config in _listed(card.get("configs")) if isinstance(card, dict) else ():
        config["default"] = str(config.get("default")).lower() == "true"
    return card if isinstance(card, dict) else {}


def _listed(value: Any) -> list[dict[str, Any]]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict)]


def _json(file: epath.Path) -> Mapping[str, Any]:
    return _parsed(file.read_bytes(), file) if file.exists() else {}


def _parsed(content: bytes, file: epath.Path) -> Mapping[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise UserError(f"The metadata in {file} cannot be read: {error}") from None

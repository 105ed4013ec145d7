"""Which files of a user's folder make up each split."""

import re

from etils import epath

from isoflop.errors import UserError

SPLITS = {"train": "train", "validation": "validation|valid|val|dev", "test": "test"}

_PART = r"[-_.]?(part[-_]?)?\d+([-_]of[-_]\d+(-[0-9a-f]+)?)?"


def split_files(folder: epath.Path, split: str) -> list[epath.Path]:
    """train.csv and numbered parts such as train-1.csv or, without those, train_ANYTHING.csv."""
    named = files_named_for(folder, split)
    plain = re.compile(rf"({SPLITS[split]})({_PART})?", re.IGNORECASE)
    found = [file for file in named if plain.fullmatch(stem_of(file))] or named
    if len({re.sub(f"{_PART}$", "", stem_of(file).lower()) for file in found}) > 1:
        raise UserError(
            f"{folder} has {', '.join(file.name for file in found)}. Keep one as the {split} "
            "split, or number its parts."
        )
    return found


def files_named_for(folder: epath.Path, split: str) -> list[epath.Path]:
    named = re.compile(rf"({SPLITS[split]})([-_.\d].*)?\.\w+", re.IGNORECASE)
    return sorted(f for f in folder.iterdir() if named.fullmatch(f.name) and not f.is_dir())


def stem_of(file: epath.Path) -> str:
    return re.sub(r"(?i)\.\w+(\.gz)?$", "", file.name)

"""The files that CORPUS names, and the split that each belongs to."""

import collections
import glob
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from isoflop import storage
from isoflop.data.readers import c4_format, data_folders, documents, hub, split_files, tables
from isoflop.data.readers.data_folders import DataFolder
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError

logger = logging.getLogger(__name__)

# BabyLM's files end in their split, and WikiText's in .raw or .tokens.
_TEXT_SUFFIXES = {*documents.SUFFIXES, ".raw", ".tokens", ".train", ".dev", ".valid", ".test"}
_WORKBOOKS = (".xlsx", ".xls", ".ods")


class CorpusFile(NamedTuple):
    """`split` is "train", "validation", "test", or None if nothing says."""

    file: epath.Path
    split: str | None


def find(patterns: Sequence[str]) -> list[CorpusFile]:
    """Expands files, folders, globs and names on the Hub, in order. Each file comes once."""
    paths = [hub.path_of(pattern) for pattern in patterns]
    named = [
        path
        for path, exists in zip(paths, storage.for_each_path(_is_file, paths), strict=True)
        if exists
    ]
    # A shell expands folder/* to its README too.
    data = [file for file in named if not split_files.is_bookkeeping(file)]
    data = c4_format.finished(data if data or len(named) < len(paths) else named)
    splits = split_files.splits_of([[file.name] for file in data])
    by_name = dict.fromkeys(named, ()) | {
        file: (CorpusFile(file, c4_format.split_of(file) or _main_split(split)),)
        for file, split in zip(data, splits, strict=True)
    }
    found = (by_name[path] if path in by_name else _expanded(path) for path in paths)
    files = list({one.file: one for one in itertools.chain.from_iterable(found)}.values())
    for file, _ in files:
        if documents.suffix(file) in _WORKBOOKS:
            raise UserError(f"{file} is a table that isoflop cannot open. Save it as CSV.")
    _refuse_copies(files)
    return files


def _is_file(path: epath.Path) -> bool:
    return path.exists() and not path.is_dir()


def _expanded(path: epath.Path) -> list[CorpusFile]:
    if data_folders.is_folder(path):
        if (path / "study.json").exists() and (path / "pretrain").is_dir():
            raise UserError(f"{path} has a study's files too. Name the text alone, by a glob.")
        own = _main_split(split_files.split_named(path.name))  # As in saved/validation.
        found = [
            CorpusFile(f, split or own) for f, split in _readable(_sorted(DataFolder.at(path)))
        ]
    else:
        if not (matches := storage.matching(str(path))):
            raise UserError(f"no file or folder matches {str(path)!r}.")
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        are_folders = storage.for_each_path(lambda match: match.is_dir(), matches)
        by_file: dict[epath.Path, str | None] = {}
        for match, is_folder in zip(matches, are_folders, strict=True):
            by_file |= _readable(_sorted(DataFolder.at(match))) if is_folder else [(match, None)]
        files = data_folders.without_bookkeeping(root, list(by_file))
        by_name = dict(_sorted(DataFolder.of(root, files)))
        found = [
            CorpusFile(file, by_file[file] or by_name[file]) for file in files if file in by_name
        ]
    if not found:
        raise UserError(
            f"{path} holds no data: no text, JSON Lines or table, and a README or a licence is "
            "never read. Name files of any other suffix by a glob."
        )
    return found


def _sorted(folder: DataFolder) -> list[CorpusFile]:
    found = [CorpusFile(file, None) for file in folder.unsplit]
    has_train = "train" in map(_main_split, folder.splits)
    for split, files in folder.splits.items():
        if _main_split(split) or not has_train:
            found += [CorpusFile(file, _main_split(split)) for file in files]
        else:
            logger.warning(
                "The split %s of %s is left out. To train on it, add a glob of its files alone.",
                split, folder.path, extra={"once": True},
            )  # fmt: skip
    return sorted(found, key=lambda one: one.file.parts)


def _main_split(split: str | None) -> str | None:
    main = (split or "").partition("_")[0]
    return main if main in split_files.SPLITS else None


def _readable(found: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Of a folder's files. Some that are named for no split only describe the data.

    They are a CSV beside any other format, and text beside a library's training files.
    """
    suffixes = {*_TEXT_SUFFIXES, *tables.SUFFIXES}
    about: set[str] = set()
    if any(documents.suffix(file) in suffixes - {*tables.DELIMITED} for file, _ in found):
        about.update(tables.DELIMITED)
    if any(split == "train" and documents.suffix(f) in tables.BINARY for f, split in found):
        about.update(_TEXT_SUFFIXES - {*tables.JSON})
    kept, others = [], ReadWarnings()
    for one in found:
        if (suffix := documents.suffix(one.file)) in suffixes and (
            one.split or suffix not in about
        ):
            kept.append(one)
        else:
            others.add("files left out of the corpus, unless a path or a glob names them", one.file)
    for message in others.messages():
        logger.warning("%s", message, extra={"once": True})
    return kept


def _refuse_copies(files: Sequence[CorpusFile]) -> None:
    for first, second, *_ in _same_stems(files):
        raise UserError(
            f"{first} and {second.name} look like one file in two formats, which would be read "
            f"twice. Name one format by a glob, as in '{first.parent}/*{first.suffix}'."
        )


def _same_stems(files: Sequence[CorpusFile]) -> Iterator[list[epath.Path]]:
    by_stem = collections.defaultdict(list)
    for file, split in files:
        # TFDS numbers its shards after the suffix.
        if split and documents.suffix(file) in tables.SUFFIXES and "-of-" not in file.suffix:
            by_stem[file.parent, split_files.stem_of(file)].append(file)
    return (same for same in by_stem.values() if len(same) > 1)

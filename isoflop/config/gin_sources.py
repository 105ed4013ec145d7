"""Finds gin files, follows their includes, and puts them in the order in which they apply."""

import dataclasses
import enum
import functools
import os
import pathlib
import re
from collections.abc import Iterator, Sequence

from etils import epath

from isoflop import storage
from isoflop.config import t5x_names
from isoflop.config.gin_flags import GinFlags
from isoflop.data.readers import text_files
from isoflop.errors import UserError, suggest

PACKAGED = pathlib.Path(__file__).parent.parent / "gin"
# Read like a user's own files, so that a copy behaves the same.
EXAMPLES = PACKAGED.parent / "examples"

_INCLUDE = re.compile(r"""^include\s+(['"])(.+?)\1.*$""", re.MULTILINE)
_MACRO_DEFINITION = re.compile(r"^([A-Za-z_]\w*)\s*=", re.MULTILINE)


class Rank(enum.IntEnum):
    """A higher rank overrides a lower one. Within a rank, the later source wins."""

    RUN = 0  # isoflop's runs/
    BLOCK = 1  # isoflop's models/ and objectives/
    VARIANT = 2  # isoflop's models/variants/
    FILE = 3
    FLAG = 4
    ARM = 5


@dataclasses.dataclass(frozen=True)
class GinSource:
    """Lines of gin. `folder` is where a user's file lies, and so where its imports may.

    `of_arm` says that an arm or a size of a study names it.
    """

    name: str
    text: str
    rank: Rank
    packaged: bool = False
    folder: str | None = None
    of_arm: bool = False

    @property
    def macros(self) -> list[str]:
        return _MACRO_DEFINITION.findall(self.text)

    @property
    def is_example(self) -> bool:
        """Whether this is one of the examples inside the package, and not a copy of it."""
        return pathlib.Path(os.path.realpath(self.name)).is_relative_to(EXAMPLES.resolve())


def collect(
    flags: GinFlags, base: Sequence[str] = (), arm: Sequence[str] = (), size: Sequence[str] = ()
) -> list[GinSource]:
    """`base` names isoflop's files that a command implies.

    `arm` and `size` have files and lines of gin. A model in `size` gives only its size.
    """
    folders = [storage.path_of(path) for path in (".", *flags.search_paths)]
    sources = [source for name in base for source in _read(name, [], Rank.FILE)]
    sources += [source for name in flags.files for source in _read(name, folders, Rank.FILE)]
    sources += _inline("the command line", flags.bindings, folders, Rank.FLAG)

    folders += [storage.path_of(source.folder) for source in sources if source.folder]
    files = [item for item in (*arm, *size) if item.endswith(".gin")]
    own: list[GinSource] = []
    sizes: list[GinSource] = []
    for name in files:
        read = list(_read(name, folders, Rank.ARM))
        if name in size and _is_sized_model(read[-1]):
            sizes.append(_only_size(read[-1]))
        else:
            own += read
    own = [*_models_on_top(own, sizes, sources), *own]
    own += _inline("ARMS", [item for item in (*arm, *size) if item not in files], folders, Rank.ARM)
    sources += [dataclasses.replace(source, of_arm=source.rank != Rank.RUN) for source in own]

    # A run file that is named twice must not reset what another run file set in between.
    runs = dict.fromkeys(source for source in sources if source.rank == Rank.RUN)
    others = [source for source in sources if source.rank != Rank.RUN]
    return [*runs, *sorted(others, key=lambda source: source.rank)]


@functools.cache
def packaged_macros() -> frozenset[str]:
    texts = (file.read_text("utf-8") for file in PACKAGED.rglob("*.gin"))
    return frozenset(name for text in texts for name in _MACRO_DEFINITION.findall(text))


def packaged_files_with(macro: str) -> list[str]:
    """The names of isoflop's files that read the macro."""
    files = sorted(PACKAGED.rglob("*.gin"))
    reading = (file for file in files if re.search(rf"%{macro}\b", file.read_text("utf-8")))
    return [file.relative_to(PACKAGED).as_posix() for file in reading]


def models_among(size: Sequence[str]) -> list[str]:
    """Those of a size's files and lines that are isoflop's model files."""
    known = {f"models/{file.name}" for file in PACKAGED.glob("models/*.gin")}
    return [item for item in size if item in known]


def _is_sized_model(source: GinSource) -> bool:
    return source.packaged and source.name.rpartition("/")[0] == "models"


def _only_size(model: GinSource) -> GinSource:
    """A model file's block has its size. Its style is in the file that it includes."""
    (block,) = re.findall(r"(?m)^TransformerConfig:\n(?:  .*\n?)+", model.text)
    return dataclasses.replace(model, text=block)


def _models_on_top(
    own: Sequence[GinSource], sizes: Sequence[GinSource], shared: Sequence[GinSource]
) -> Iterator[GinSource]:
    """An arm that names a model gets it with every variant. A user's VOCABULARY_SIZE holds."""
    models = [s for s in own if s.rank == Rank.BLOCK and s.name.startswith("models/")]
    # A size overwrites only the variants that set a width.
    undone = [s for s in shared if models or (sizes and "embedding_size" in s.text)]
    applying = [*undone, *own]
    for source in [*models, *sizes, *(s for s in applying if s.rank == Rank.VARIANT)]:
        text = re.sub(r"(?m)^VOCABULARY_SIZE.*", "", source.text)
        yield dataclasses.replace(source, text=text, rank=Rank.ARM)


def _inline(
    name: str, lines: Sequence[str], folders: Sequence[epath.Path], rank: Rank
) -> Iterator[GinSource]:
    if lines:
        yield from _with_includes(GinSource(name, "\n".join(lines), rank), folders, rank, ())


def _read(
    name: str, folders: Sequence[epath.Path], rank: Rank, including: tuple[str, ...] = ()
) -> Iterator[GinSource]:
    file = _locate(name, folders)
    text = "\n".join(line for _, line in text_files.read_lines(file))
    real = pathlib.Path(os.path.realpath(file))
    if real.is_relative_to(PACKAGED.resolve()):
        inside = real.relative_to(PACKAGED.resolve())
        ranks = {"runs": Rank.RUN, "models": Rank.BLOCK, "objectives": Rank.BLOCK}
        own = Rank.VARIANT if inside.parent.name == "variants" else ranks.get(inside.parts[0], rank)
        source = GinSource(inside.as_posix(), text, own, packaged=True)
        folders = []
    else:
        source = GinSource(str(file), text, rank, folder=str(file.parent))
        folders = [file.parent, *folders]
    if str(real) in including:
        raise UserError(f"{source.name} includes itself. Rename it, or remove the include.")
    yield from _with_includes(source, folders, rank, (*including, str(real)))


def _with_includes(
    source: GinSource, folders: Sequence[epath.Path], rank: Rank, including: tuple[str, ...]
) -> Iterator[GinSource]:
    for match in _INCLUDE.finditer(source.text):
        try:
            yield from _read(match[2], folders, rank, including)
        except UserError as error:
            line = source.text.count("\n", 0, match.start()) + 1
            raise UserError(f"{source.name}:{line}: {error}") from None
    yield dataclasses.replace(source, text=_INCLUDE.sub("", source.text))


def _locate(name: str, folders: Sequence[epath.Path]) -> epath.Path:
    if advice := t5x_names.file_advice(name):
        raise UserError(advice)
    path = storage.path_of(name)
    absolute = path.is_absolute() or "://" in name
    folders = [*folders, epath.Path(PACKAGED), epath.Path(EXAMPLES.parent)]
    for file in [path] if absolute else [folder / name for folder in folders]:
        if file.exists() and not file.is_dir():
            return file
    known = [file.relative_to(PACKAGED).as_posix() for file in PACKAGED.rglob("*.gin")]
    known += [file.relative_to(EXAMPLES.parent).as_posix() for file in EXAMPLES.rglob("*.gin")]
    t5xs = " isoflop has none of T5X's files: see docs/t5x.md." if name.startswith("t5x/") else ""
    raise UserError(f"There is no gin file {name}.{t5xs or suggest(name, known)}")

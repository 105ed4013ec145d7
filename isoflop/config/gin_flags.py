"""Turns T5X-style flags into lines of gin."""

import ast
import dataclasses
import re
from collections.abc import Sequence

from isoflop.config import t5x_names
from isoflop.errors import UserError

# These name things, so "2024" is a folder and not a number.
_NAMES_SOMETHING = re.compile(
    r".*_(DIRS?|PATH|NAME|MODULE)|CORPUS|VOCABULARY|SPLIT|BAD_WORDS|DOMAINS|URLS"
)
_REFERENCE = re.compile(r"%[\w./]+|@[\w./]+(\(\))?")


@dataclasses.dataclass(frozen=True)
class GinFlags:
    files: tuple[str, ...] = ()
    search_paths: tuple[str, ...] = ()
    bindings: tuple[str, ...] = ()

    def binding(self, **macros: object) -> "GinFlags":
        """These flags, with the macros that are not None set last."""
        lines = [f"{name} = {value!r}" for name, value in macros.items() if value is not None]
        return dataclasses.replace(self, bindings=(*self.bindings, *lines))

    def arguments(self) -> list[str]:
        """What gives another process these flags."""
        return [
            *(f"--gin_file={file}" for file in self.files),
            *(f"--gin_search_paths={path}" for path in self.search_paths),
            *(f"--gin_bindings={line}" for line in self.bindings),
        ]


def split_off_bindings(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns each --gin.NAME=VALUE as a line of gin, and the other arguments."""
    bindings, rest = [], []
    for argument in argv:
        if not argument.startswith("--gin."):
            if argument.startswith("--") and (advice := t5x_names.advice(argument.split("=")[0])):
                raise UserError(advice)
            rest.append(argument)
            continue
        name, equals, value = argument.removeprefix("--gin.").partition("=")
        if not equals:
            raise UserError(f"{argument} has no value. Write {argument}=VALUE.")
        bindings.append(f"{name} = {_as_gin(name, value.strip())}")
    return bindings, rest


def _as_gin(name: str, value: str) -> str:
    if _REFERENCE.fullmatch(value):
        return value
    try:
        literal = ast.literal_eval(value)
    except (ValueError, SyntaxError):
        if re.fullmatch(r"\[[^\[\]]*\]", value):  # A list whose quotes the shell took.
            return f"[{', '.join(_as_gin(name, item.strip()) for item in value[1:-1].split(','))}]"
        if value.startswith("{") and value.endswith("}") and ":" in value:
            return re.sub(r"""(?<=[{,])\s*([^\s'",:{}]+)\s*:""", r"'\1':", value)
        return repr(value)
    if _NAMES_SOMETHING.fullmatch(name) and isinstance(literal, int | float | tuple):
        return repr(value)
    return repr(literal)

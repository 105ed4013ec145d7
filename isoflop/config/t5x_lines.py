"""Finds the lines of a user's gin that only T5X can follow."""

import contextlib
import io
import tokenize
from collections.abc import Collection, Iterator

from gin import config_parser

from isoflop.config import t5x_names


class _References(config_parser.ParserDelegate):
    """Notes what a value refers to, and looks nothing up."""

    def __init__(self) -> None:
        self.seen: list[str] = []

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> str:
        self.seen.append(scoped_configurable_name.rpartition("/")[2])
        return f"@{scoped_configurable_name}"

    def macro(self, macro_name: str) -> str:
        return f"%{macro_name}"


def refusals(text: str, own_macros: Collection[str]) -> Iterator[tuple[int, str]]:
    """Yields the number of each such line, with a message. `own_macros` are put to another use."""
    references = _References()
    with contextlib.suppress(SyntaxError, tokenize.TokenError, ValueError):  # Gin reports these.
        for statement in config_parser.ConfigParser(io.StringIO(text + "\n"), references):
            messages = []
            if isinstance(statement, config_parser.ImportStatement):
                messages = [t5x_names.advice(f"import {statement.module}")]
            elif isinstance(statement, config_parser.BlockDeclaration):
                references.seen.clear()  # Its bindings follow.
            elif isinstance(statement, config_parser.BindingStatement):
                if statement.arg_name:
                    messages = [t5x_names.binding_advice(statement.selector, statement.arg_name)]
                elif statement.selector not in own_macros:
                    messages = [t5x_names.macro_advice(statement.selector, statement.value)]
            messages += [t5x_names.binding_advice(name) for name in references.seen]
            references.seen.clear()
            if message := next(filter(None, messages), None):
                yield statement.location.line_num, message

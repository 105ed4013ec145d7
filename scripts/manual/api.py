"""The reference of Python's names and gin's classes, from their signatures and docstrings."""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

import gin

from isoflop.config import configurables
from scripts.manual.markup import prose, table

MODULES = (
    "isoflop", "isoflop.objectives", "isoflop.objectives.corruption",
    "isoflop.objectives.positions", "isoflop.models", "isoflop.testing", "isoflop.extend",
    "isoflop.extend.data", "isoflop.extend.kinds", "isoflop.extend.inference",
)  # fmt: skip
_SECTION = re.compile(r"(?m)^(Args|Attributes|Raises|Returns|Yields):\n((?:(?: .*)?\n)+)")
_Function = ast.FunctionDef


def entries() -> Iterator[str]:
    """Yields every public name, and then the sets of keywords that their signatures unpack."""
    keywords: dict[type, None] = {}
    for module in map(importlib.import_module, MODULES):
        yield f"## `{module.__name__}`"
        if module.__name__ != "isoflop":
            yield from _docstring(module.__doc__)
        for name in sorted(_public(module), key=str.lower):
            value = getattr(module, name)
            yield f"### `{name}` {{#{_anchor(module, name)}}}"
            if inspect.ismodule(value):
                yield prose(value.__doc__.partition("\n\n")[0])
            else:
                yield from _entry(name, value, keywords)
    yield "## Keywords"
    pending = list(keywords)
    for options in pending:
        names = [ast.unparse(base) for base in _definition(options).bases]
        bases = [_found(name, options.__module__) for name in names if name != "TypedDict"]
        pending += [base for base in bases if base not in pending]
        yield f"### `{options.__name__}` {{#{options.__name__}}}"
        yield from _class(options, {})
        if bases:
            yield f"It also has the keywords of {_links(bases)}."


def gin_entries() -> Iterator[str]:
    """Yields what gin files can bind. Classes that Python has too are only linked."""
    configurables.register()
    homes = {
        id(getattr(module, name)): f"api.md#{_anchor(module, name)}"
        for module in map(importlib.import_module, reversed(MODULES))
        for name in _public(module)
    }
    bound = {one.name: one for _, one in gin.config._REGISTRY.items() if one.module == "isoflop"}
    homed = {name: homes.get(id(bound[name].wrapped)) for name in sorted(bound)}
    yield "## Bindings"
    yield "The defaults here are the classes' own, which the packaged gin files may override."
    yield "### In the Python API"
    yield ", ".join(f"[`{name}`]({home})" for name, home in homed.items() if home)
    for name in (name for name, home in homed.items() if not home):
        yield f"### `{name}`"
        yield from _entry(name, bound[name].wrapped, {})


def _anchor(module: Any, name: str) -> str:
    return f"{module.__name__}.{name.strip('_')}"  # Markdown would make __version__ bold.


def _public(module: Any) -> list[str]:
    if hasattr(module, "__all__"):
        return module.__all__
    ours = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return [name for name in ours if not name.startswith("_")]


def _entry(name: str, value: Any, keywords: dict[type, None]) -> Iterator[str]:
    ours = str(getattr(value, "__module__", "")).startswith("isoflop")
    if ours and inspect.isclass(value):
        yield from _class(value, keywords)
    elif ours and inspect.isfunction(value := inspect.unwrap(value)):
        yield from _function(name, _definition(value), value.__doc__, value.__module__, keywords)
    elif isinstance(value, str | bytes):
        yield f"`{value!r}`"
    elif isinstance(value, int | tuple | dict):
        yield f"`{list(value) if isinstance(value, dict) else value}`"
    else:
        yield f"The type `{_short(inspect.formatannotation(value))}`."


def _class(cls: type, keywords: dict[type, None]) -> Iterator[str]:
    ours = [base for base in cls.__mro__ if base.__module__.startswith("isoflop")]
    doc = ast.get_docstring(_definition(cls))
    methods = [node for node in _definition(cls).body if isinstance(node, _Function)]
    if init := next((node for node in methods if node.name == "__init__"), None):
        yield from _function(cls.__name__, init, doc, cls.__module__, keywords)
    else:
        fields = _fields(cls, ours)
        yield from _docstring(doc, omit="Attributes" if fields else "")
        if fields:
            yield table(("Field", "Default", "Meaning"), fields)
    for node in methods:
        overrides = any(node.name in vars(base) for base in ours[1:])
        is_public = node.name == "__call__" or node.name[0] != "_"
        if is_public and not overrides and (text := ast.get_docstring(node)):
            name = f"{cls.__name__}.{node.name}"
            yield from _function(name, node, text, cls.__module__, keywords)


def _fields(cls: type, ours: list[type]) -> list[tuple[str, str, str]]:
    types, described = {}, {}
    for base in reversed(ours):
        definition = _definition(base)
        for node in definition.body:
            if isinstance(node, ast.AnnAssign):
                types[ast.unparse(node.target)] = ast.unparse(node.annotation)
        for title, body in _SECTION.findall(f"{ast.get_docstring(definition)}\n"):
            if title == "Attributes":
                described |= {n: text for names, text in _items(body) for n in names.split(", ")}
    # A constant of the class is no setting, so only the class that describes it lists it.
    for name in [name for name, kind in types.items() if kind.startswith("ClassVar")]:
        if f"{name}:" not in (ast.get_docstring(_definition(cls)) or ""):
            del types[name]
            described.pop(name, None)
    defaults = dict(getattr(cls, "_field_defaults", {}))
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return [
        (
            f"`{name}`",
            _default(defaults[name]) if name in defaults else "",
            f"{prose(described.get(name, ''))} {f'Type: `{types[name]}`' * (name in types)}",
        )
        for name in types | described
        if name[0] != "_"
    ]


def _default(value: object) -> str:
    return f"`{type(value).__name__}(…)`" if dataclasses.is_dataclass(value) else f"`{value!r}`"


def _function(
    name: str, node: _Function, doc: str | None, module: str, keywords: dict[type, None]
) -> Iterator[str]:
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    is_property = any("property" in ast.unparse(one) for one in node.decorator_list)
    signature = (
        name + returns.replace(" ->", ":") if is_property else f"{name}({arguments}){returns}"
    )
    yield f"```{{.python .signature}}\n{signature}\n```"
    yield from _docstring(doc)
    for unpacked in re.findall(r"Unpack\[([\w.]+)\]", arguments):
        options = _found(unpacked, module)
        keywords[options] = None
        yield f"Its other keywords are {_links([options])}."


def _docstring(doc: str | None, omit: str = "") -> Iterator[str]:
    parts = _SECTION.split(inspect.cleandoc(doc or "") + "\n")
    for text, title, body in zip(parts[::3], [*parts[1::3], ""], [*parts[2::3], ""], strict=True):
        for paragraph in filter(str.strip, text.split("\n\n")):
            if paragraph.startswith("    ") or re.search(r"\S {3,}\S", paragraph):
                yield f"```text\n{textwrap.dedent(paragraph).rstrip()}\n```"
            elif paragraph.startswith("- "):
                yield "\n".join(f"- {prose(one)}" for one in re.split(r"(?m)^- ", paragraph)[1:])
            else:
                yield prose(paragraph)
        if title in ("Returns", "Yields"):
            yield prose(f"{title}: {body}")
        elif title and title != omit:
            header = {"Args": "Argument", "Attributes": "Attribute"}.get(title, title)
            yield table((header, "Meaning"), ((f"`{n}`", prose(t)) for n, t in _items(body)))


def _items(section: str) -> list[tuple[str, str]]:
    items = re.split(r"\n(?=\S)", textwrap.dedent(section).strip())
    return [item.partition(":")[::2] for item in items]


def _links(options: list[type]) -> str:
    return " and ".join(f"[`{one.__name__}`](#{one.__name__})" for one in options)


def _found(name: str, module: str) -> type:
    return functools.reduce(getattr, name.split("."), sys.modules[module])


def _short(annotation: str) -> str:
    return re.sub(r"\b(?:[a-z_]\w*\.)+(?=\w)", "", annotation)


@functools.cache
def _module_tree(name: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[name]))


def _definition(value: Any) -> Any:
    """The source's own words, in which aliases such as PathLike are not expanded."""
    body = reversed(_module_tree(value.__module__).body)
    return next(node for node in body if getattr(node, "name", None) == value.__name__)

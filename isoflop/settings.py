"""Frozen, type-checked settings that can be written as JSON, hashed and compared."""

import dataclasses
import functools
import hashlib
import json
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from isoflop.errors import UserError

T = TypeVar("T")

TYPE_KEY = "type"


def incidental(default: T) -> T:
    """Marks a field that cannot change a result, and so is no part of a job's identity."""
    return dataclasses.field(default=default, metadata={"incidental": True})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base of frozen dataclasses whose values come from people.

    Values are checked against the annotations and given one spelling (1e3 steps is 1000, a list
    is a tuple), so that equal settings hash alike.
    """

    def __post_init__(self) -> None:
        annotations = _annotations(type(self))  # type: ignore[arg-type]
        for field in dataclasses.fields(self):
            value, annotation = getattr(self, field.name), annotations[field.name]
            try:
                object.__setattr__(self, field.name, _conform(value, annotation))
            except TypeError:
                self.require(field.name, False, _in_words(annotation))
        self.check()

    def check(self) -> None:
        """Override to refuse values that have the right type but make no sense."""

    def require(self, name: str, holds: bool, expectation: str) -> None:
        if not holds:
            raise UserError(
                f"{type(self).__name__}.{name} must be {expectation}, not {getattr(self, name)!r}."
            )

    def require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self.require(name, value is None or value > 0, "above 0")


def describe(value: Any, *, defaults: bool = True) -> Any:
    """Returns settings as plain JSON values, without their incidental fields.

    Identities leave out `defaults`, so that a setting added in a later release does not make
    finished jobs look new.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {
            field.name: describe(getattr(value, field.name), defaults=defaults)
            for field in dataclasses.fields(value)
            if not field.metadata.get("incidental")
            and (defaults or getattr(value, field.name) != field.default)
        }
        return {TYPE_KEY: type(value).__name__, **fields}
    if isinstance(value, Mapping):
        return {str(key): describe(item, defaults=defaults) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item, defaults=defaults) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UserError(
        f"{value!r} cannot be recorded as a setting. Use numbers, strings, tuples and frozen "
        "dataclasses, so that a change to it can be noticed."
    )


def rebuild(description: Any) -> Any:
    """Inverts `describe`. Only classes already imported are used: stored data imports nothing."""
    if isinstance(description, list):
        return tuple(rebuild(item) for item in description)
    if not isinstance(description, dict):
        return description
    fields = {key: rebuild(item) for key, item in description.items() if key != TYPE_KEY}
    if TYPE_KEY not in description:
        return fields
    classes = _subclasses(Settings)
    name = description[TYPE_KEY]
    if name not in classes:
        raise UserError(
            f"{name} is not defined. Import its module, as in --gin_bindings='import my_module'."
        )
    return classes[name](**fields)


def fingerprint(value: Any) -> str:
    canonical = json.dumps(describe(value, defaults=False), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def flatten(description: Any, prefix: str = "") -> dict[str, Any]:
    """Turns {"a": {"b": 1}} into {"a.b": 1}."""
    if not isinstance(description, dict):
        return {prefix: description}
    return {
        path: leaf
        for key, item in description.items()
        for path, leaf in flatten(item, f"{prefix}.{key}" if prefix else key).items()
    }


@functools.cache
def _annotations(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


def _subclasses(cls: type) -> dict[str, type]:
    # Gin wraps a class in a subclass of the same name; the original must win.
    found: dict[str, type] = {}
    children: list[type] = cls.__subclasses__()
    for child in children:
        found |= _subclasses(child)
    return found | {cls.__name__: cls}


def _conform(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            try:
                return _conform(value, option)
            except TypeError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        if len(kinds) == len(items):
            return tuple(map(_conform, items, kinds))
    elif origin is dict:
        if isinstance(value, dict):
            return {_conform(k, arguments[0]): _conform(v, arguments[1]) for k, v in value.items()}
    elif annotation in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and math.isfinite(value) and (annotation is float or value == int(value)):
            return annotation(value)
    elif annotation is Any or not isinstance(annotation, type) or isinstance(value, annotation):
        return value
    raise TypeError


def _in_words(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_in_words, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple and arguments[-1] is not ...:
        return f"({', '.join(map(_in_words, arguments))})"
    if origin is tuple:
        return f"a list in which each item is {_in_words(arguments[0])}"
    if origin is dict:
        return f"a dict in which each value is {_in_words(arguments[1])}"
    words = {int: "a whole number", float: "a number", str: "a string", bool: "True or False"}
    return (words | {type(None): "None"}).get(annotation) or (
        f"a {annotation.__name__}, which gin writes as @Name()"
    )

"""Describes a class of a notebook or a script, which has no file of its own to hash."""

import argparse
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_MAIN = "__main__"
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, slice, types.EllipsisType)


class Definition:
    """All that decides what a class does: its code, its defaults, and the globals that it reads.

    Attributes:
        parts: strings that change whenever one of those does, and not with comments or layout.
        modules: the names of the other modules that it uses.
    """

    def __init__(self, cls: type) -> None:
        self.modules: set[str] = set()
        self._seen: dict[int, Any] = {}  # Holds each value, so that its id is not used again.
        self.parts = list(self._of(cls))

    def _of(self, value: Any) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            yield value.__name__
        elif isinstance(value, list | tuple):
            yield from (str(len(value)), *(part for item in value for part in self._of(item)))
        elif isinstance(value, set | frozenset):
            yield from sorted(part for item in value for part in self._of(item))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self._of_object(value)

    def _of_object(self, value: Any) -> Iterator[str]:
        value = inspect.unwrap(value)  # Flax, gin and jax.jit wrap what they are given.
        if isinstance(value, types.CodeType):
            yield from self._of((value.co_code, value.co_names, value.co_consts))
        elif isinstance(value, Mapping):
            yield from self._of(list(value.items()))
        elif isinstance(value, property):
            yield from self._of(value.fget)
        elif isinstance(value, functools.cached_property):
            yield from self._of(value.func)
        elif isinstance(value, functools.partial):
            yield from self._of((value.func, value.args, value.keywords))
        elif isinstance(value, type | types.FunctionType) and value.__module__ != _MAIN:
            self.modules.add(value.__module__)
            yield f"{value.__module__.partition('.')[0]} {value.__qualname__}"
        elif isinstance(value, type):
            yield from self._of((value.__name__, value.__bases__, _members(value)))
        elif isinstance(value, types.FunctionType):
            known = value.__globals__
            read = {name: known[name] for name in _globals_read(value.__code__) if name in known}
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            yield from self._of((value.__code__, value.__defaults__, value.__kwdefaults__))
            yield from self._of((read, cells))
        elif hasattr(value, "__array__"):
            array = np.asarray(value)
            content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            yield f"{array.dtype} {array.shape} {hashlib.sha256(content).hexdigest()}"
        else:
            yield from self._of(type(value))
            if dataclasses.is_dataclass(value):
                yield from self._of([getattr(value, f.name) for f in dataclasses.fields(value)])
            elif type(value).__module__ == _MAIN or isinstance(value, _NAMESPACES):
                yield from self._of(getattr(value, "__dict__", None))
            else:  # Such as a path, a pattern or a compiled function.
                yield re.sub(r"0x[0-9a-fA-F]+", "", repr(value))


def _members(cls: type) -> dict[str, Any]:
    """What the class's body defines, without what Python and dataclasses add to it."""

    def is_written(name: str, member: Any) -> bool:
        code = getattr(inspect.unwrap(member), "__code__", None)
        added = name.startswith("__") and (code is None or "__create_fn__" in code.co_qualname)
        return not added and name != "_abc_impl"

    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    factories = {f"{field.name}()": field.default_factory for field in fields}
    return {
        name: one for name, one in sorted(vars(cls).items()) if is_written(name, one)
    } | factories


def _globals_read(code: types.CodeType) -> Iterator[str]:
    steps = dis.get_instructions(code)
    yield from (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_read(inner)

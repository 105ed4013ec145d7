"""Fingerprints the user's Python behind a config, so an edit never shows old scores."""

import ast
import contextlib
import importlib.util
import pathlib
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from isoflop import settings
from isoflop.errors import UserError
from isoflop.objectives import mixtures
from isoflop.training import own_code
from isoflop.training.cost import flops
from isoflop.training.live_code import Definition

_INSTALLED = [
    pathlib.Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")
]

_snapshots: list[dict[pathlib.Path, bytes]] = []
# By the name of a fingerprint: the class or the module's spec behind it, and its last value.
_last_seen: dict[str, tuple[object, str]] = {}


@contextlib.contextmanager
def snapshot() -> Iterator[None]:
    """Within this, each file is read only once, since an edit does not change the loaded code."""
    _snapshots.append({})
    try:
        yield
    finally:
        _snapshots.pop()


def fingerprints(*values: Any, modules: Sequence[str] = ()) -> dict[str, str]:
    """Hashes the modules that define these settings' classes, and the user's that they import.

    Comments and layout do not count. Of installed packages, only a class's own is followed. Of a
    notebook or a script, only the class and what it refers to count.
    """
    classes = set(settings.classes_in(values))
    roots = {cls.__module__ for cls in classes} - {"__main__"} | set(modules)
    packages = {name.partition(".")[0] for name in roots} - {"isoflop", *sys.stdlib_module_names}
    found: dict[str, str] = {}
    waiting = list(roots)
    for cls in (cls for cls in classes if cls.__module__ == "__main__"):
        definition = Definition(cls)
        found[f"__main__.{cls.__qualname__}"] = settings.fingerprint(definition.parts)
        waiting += definition.modules
    while waiting:
        name = waiting.pop()
        package = name.partition(".")[0]
        if name in found or package == "isoflop" or (file := _source_file(name)) is None:
            continue
        if package in packages or not is_installed(file):
            read = _snapshots[-1] if _snapshots else {}
            tree = ast.parse(read.setdefault(file, file.read_bytes()))
            found[name] = _fingerprint_of(tree)
            waiting += imports(tree, name if file.stem == "__init__" else name.rpartition(".")[0])
    return dict(sorted(found.items()))


def follow_edits(*values: Any) -> None:
    """Makes sure that the code which runs for these settings is the code that is fingerprinted.

    A notebook lives through edits. If a class reads a function or a constant that has changed, what
    was compiled from the old one is forgotten.

    Raises:
        UserError: if a module's file has changed, and the module was not reloaded.
    """
    for name in own_code.edited():
        raise UserError(f"isoflop.{name} was edited after it was imported. Restart Python.")
    used = list(settings.classes_in(values))
    classes = {f"__main__.{cls.__qualname__}": cls for cls in used}
    current = fingerprints(*values)
    for cls in used:
        source, now = settings.SOURCES.get(cls), current.get(cls.__module__)
        if source and now and now != _fingerprint_of(ast.parse(source)):
            raise _edited(cls.__module__)
    for name, now in current.items():
        loaded = classes.get(name) or getattr(sys.modules.get(name), "__spec__", None)
        loaded_before, before = _last_seen.get(name, (None, now))
        is_same = loaded is not None and loaded is loaded_before
        if before != now and is_same and name not in classes:
            raise _edited(name)
        if before != now and (is_same or name not in classes):
            jax.clear_caches()
            flops.forget_costs()
            mixtures.input_length_for.cache_clear()
        _last_seen[name] = loaded, now


def _edited(module: str) -> UserError:
    return UserError(
        f"The module {module} was edited after it was imported. Reload it with importlib.reload "
        "and make its objects again, or restart Python."
    )


def _fingerprint_of(tree: ast.AST) -> str:
    return settings.fingerprint(ast.unparse(tree))


def is_installed(file: pathlib.Path) -> bool:
    """Whether the file belongs to Python or to a package that pip installed."""
    return any(map(file.is_relative_to, _INSTALLED))


def _source_file(module: str) -> pathlib.Path | None:
    # Looking inside a package imports it, which is harmless only if it is imported already.
    parent = module.rpartition(".")[0]
    if parent and parent not in sys.modules:
        package = _source_file(parent)
        inside = package.with_name(module.rpartition(".")[2]) if package else None
        candidates = [inside.with_suffix(".py"), inside / "__init__.py"] if inside else []
        return next((file for file in candidates if file.exists()), None)
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    origin = spec and spec.origin
    return pathlib.Path(origin).resolve() if origin and origin.endswith(".py") else None


def imports(tree: ast.AST, package: str) -> Iterator[str]:
    """The full names that import statements give. Some may be attributes, and not modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))

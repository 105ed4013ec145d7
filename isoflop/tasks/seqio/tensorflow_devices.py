"""Leaves the accelerators to JAX, whoever imports TensorFlow. This module does not import it."""

import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType

_NAME = "tensorflow"
_LOADS_LIBTPU = "TPU_LOAD_LIBRARY"


def hide_accelerators() -> None:
    """Hides them from TensorFlow now if it is imported, and otherwise as soon as it is."""
    if imported := sys.modules.get(_NAME):
        _hide_from(imported)
    elif _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _hide_from(tensorflow: ModuleType) -> None:
    for kind in ("GPU", "TPU"):
        tensorflow.config.set_visible_devices([], kind)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # A build for TPUs takes their lock as it loads. JAX reads the same variable, later.
        before = os.environ.get(_LOADS_LIBTPU)
        os.environ[_LOADS_LIBTPU] = "0"
        try:
            super().exec_module(module)
        finally:
            if before is None:
                del os.environ[_LOADS_LIBTPU]
            else:
                os.environ[_LOADS_LIBTPU] = before
        _hide_from(sys.modules[_NAME])


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _NAME else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


_FINDER = _Finder()

"""For this much compute, which pretraining objective gives the best model?

results = isoflop.load_results("out/quickstart")
isoflop.plot(results)
"""

import importlib
from typing import TYPE_CHECKING, Any

from isoflop.version import __version__

if TYPE_CHECKING:
    from isoflop.analysis.figures.scores import plot
    from isoflop.analysis.merging import load_results

__all__ = ["__version__", "load_results", "plot"]

_HOMES = {"load_results": "isoflop.analysis.merging", "plot": "isoflop.analysis.figures.scores"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line answers without importing pandas.
    if name not in _HOMES:
        raise AttributeError(f"module 'isoflop' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

"""Grammatical error correction, as GECToR does it. See docs/correction.md."""

import pkgutil
from typing import Any

from isoflop import extend
from isoflop.contrib.gec.flags import add_flags

_SETTINGS = {"Corrections": f"{__name__}.datasets:Corrections", "Tweaks": f"{__name__}.head:Tweaks"}

extend.register_kind("correction", f"{__name__}.kind:CorrectionKind")
extend.register_task("gec_conll14", f"{__name__}.datasets:Conll14")
extend.register_task("gec_jfleg", f"{__name__}.datasets:Jfleg")
extend.register_task("gec_synthetic", f"{__name__}.datasets:Synthetic")
for _name, _place in _SETTINGS.items():
    extend.register_settings(_name, _place)
extend.register_command(
    "gec",
    extend.Command(
        "Correct grammatical errors, and score corrections.", add_flags, f"{__name__}.command:run"
    ),
)


def __getattr__(name: str) -> Any:
    """Imports `Corrections` and `Tweaks` on first use, since `isoflop --help` loads this module."""
    if name not in _SETTINGS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_SETTINGS[name])

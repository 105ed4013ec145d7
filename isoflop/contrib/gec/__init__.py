"""Grammatical error correction, as GECToR does it. See docs/correction.md."""

from isoflop import extend
from isoflop.contrib.gec.flags import add_flags

extend.register_kind("correction", f"{__name__}.kind:CorrectionKind")
extend.register_task("gec_conll14", f"{__name__}.datasets:Conll14")
extend.register_task("gec_jfleg", f"{__name__}.datasets:Jfleg")
extend.register_task("gec_synthetic", f"{__name__}.datasets:Synthetic")
extend.register_settings("Corrections", f"{__name__}.datasets:Corrections")
extend.register_settings("Tweaks", f"{__name__}.head:Tweaks")
extend.register_command(
    "gec",
    extend.Command(
        "Correct grammatical errors, and score corrections.", add_flags, f"{__name__}.command:run"
    ),
)

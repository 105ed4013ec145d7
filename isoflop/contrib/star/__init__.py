"""STAR's questions about videos, answered from text. See docs/tasks.md."""

from isoflop import extend

extend.register_task("star_blind", f"{__name__}.datasets:StarBlind")
extend.register_task("star_graph", f"{__name__}.datasets:StarGraph")
extend.register_metrics("multiple_choice", f"{__name__}.metrics:METRICS")

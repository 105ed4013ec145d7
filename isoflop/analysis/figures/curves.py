"""The IsoFLOP profiles: a panel for each arm, a line for each budget."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from isoflop.analysis.figures import canvas
from isoflop.analysis.paper.labels import Labels
from isoflop.analysis.statistics.profiles import Profile
from isoflop.analysis.terms import power_text


def of_profiles(profiles: Sequence[Profile], labels: Labels) -> Figure | None:
    """Draws score against model size. Returns None unless the parameter counts are known."""
    profiles = [one for one in profiles if all(p.costs["parameters"] > 0 for p in one.sizes)]
    if not (arms := list(dict.fromkeys(one.best.arm for one in profiles))):
        return None
    is_one_task = len({one.best.task for one in profiles}) == 1
    figure, panels = canvas.panels(map(labels.arm, arms), share_y=is_one_task)
    shades = canvas.shades(one.best.budget for one in profiles)
    styles, legend = canvas.styles(shades), dict[str, Any]()
    for one in sorted(profiles, key=lambda one: one.best.budget):
        best, axes = one.best, panels[arms.index(one.best.arm)]
        rows = [(p.costs["parameters"], p.score.mean, p.score.margin) for p in one.sizes]
        style = styles[best.budget] | {"color": shades[best.budget]}
        line = axes.errorbar(*np.transpose(rows), **style, ms=3, lw=1, elinewidth=0.6)
        legend[f"{power_text(best.budget)} FLOPs"] = line
        (ring,) = axes.plot(best.costs["parameters"], best.score.mean, "ok", **canvas.RING)
        task = next(labels.titles([best]))
        metric = labels.metric(best.metric) + " (lower is better)" * best.is_loss
        axes.set(xlabel="Weights", ylabel=canvas.wrapped(f"{task}: {metric}", canvas.room(axes)[1]))
    for axes in panels:
        canvas.tick_at(axes, ())
    held_out = all(one.is_held_out for one in profiles)
    how = "by held-out loss" if all(one.has_losses for one in profiles) else "on held-out data"
    legend[f"Best {how}" if held_out else "Best"] = ring
    canvas.add_legend(figure, legend)
    if any(point.diverged for one in profiles for point in one.sizes):
        canvas.add_remark(figure, "A size with a diverged seed has no point.")
    return figure

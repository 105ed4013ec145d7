"""Figures of fits and forecasts. What was measured is a filled marker; a forecast is dashed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from isoflop.analysis.figures import canvas
from isoflop.analysis.paper.labels import Labels
from isoflop.analysis.scaling.parabolas import Parabola
from isoflop.analysis.terms import power_text

# An estimate, and the two ends of its interval.
Band = Float[np.ndarray, "3 budgets"]

_MOST_IN_A_LEGEND = 12
_BLUE = "#0072B2"


def of_residuals(runs: pd.DataFrame, remark: str) -> Figure:
    """Draws each run's `residual` against its parameters, tokens and FLOPs, shaded by size."""
    labels = {"parameters": "parameters", "tokens": "tokens", "flops": "FLOPs"}
    figure, panels = canvas.panels([f"Residuals by {x}" for x in labels.values()], share_y=True)
    shades = canvas.shades(runs["parameters"])
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        axes.axhline(0, color="0.3", linewidth=0.8)
        colours = [shades[size] for size in runs["parameters"]]
        axes.scatter(runs[column], 100 * runs["residual"], color=colours, s=10)
        axes.set_xlabel(label)
        canvas.tick_at(axes, ())
    panels[0].set_ylabel("loss above the law (%)")
    if len(shades) <= _MOST_IN_A_LEGEND:
        entries = {f"{power_text(size)} parameters": _dot(shade) for size, shade in shades.items()}
        canvas.add_legend(figure, entries, columns=6)
    canvas.add_remark(figure, remark)
    return figure


def of_minima(
    runs: pd.DataFrame,
    parabolas: Mapping[float, Parabola],
    flops: Float[np.ndarray, " budgets"],
    sizes: Band,
    title: str,
    remark: str,
) -> Figure:
    """Draws loss against size for each budget, and beside it the minima against FLOPs."""
    figure, (left, right) = canvas.panels(["IsoFLOP profiles", title])
    shades = canvas.shades(runs["budget"])
    for budget, shade in shades.items():
        its = runs[runs["budget"] == budget]
        left.plot(its["parameters"], its["loss"], "o", color=shade, markersize=3)
        if one := parabolas.get(budget):
            along = np.geomspace(one.sizes[one.kept].min(), one.sizes[one.kept].max())
            left.plot(along, one(along), color=shade, linewidth=1.2)
            star: dict[str, Any] = {"color": shade, "markersize": 9, "markeredgecolor": "white"}
            left.plot(one.best, one(one.best), "*", **star)
            right.plot(budget, one.best, "*", zorder=3, **star)
    _trend(right, flops, sizes, max(parabolas), _BLUE)
    left.set(xlabel="parameters", ylabel="loss")
    right.set(xlabel="FLOPs", ylabel="parameters", yscale="log")
    for axes in (left, right):
        canvas.tick_at(axes, ())
    entries = {f"{power_text(budget)} FLOPs": _dot(shade) for budget, shade in shades.items()}
    entries = entries if len(entries) <= _MOST_IN_A_LEGEND else {}
    entries["minimum"] = Line2D([], [], color="0.3", marker="*", markersize=9, linestyle="")
    canvas.add_legend(
        figure, entries | _forecast_entries() if flops[-1] > max(parabolas) else entries, 5
    )
    canvas.add_remark(figure, remark)
    return figure


def of_forecast(
    measured: pd.DataFrame,
    bands: Mapping[str, tuple[Float[np.ndarray, " budgets"], Band]],
    metrics: Mapping[str, str],
    labels: Labels,
    remark: str,
) -> Figure:
    """Draws each arm's scores and its band, with a panel for each task in `metrics`.

    `measured` has `arm`, `task`, `flops`, `score` and `margin`. An arm without a band has no curve.
    """
    figure, panels = canvas.panels(map(labels.task, metrics))
    styles, entries = canvas.styles(measured["arm"]), {}
    for arm, style in styles.items():
        its = measured[measured["arm"] == arm]
        axes = panels[list(metrics).index(its["task"].iloc[0])]
        axes.errorbar(
            its["flops"],
            its["score"],
            its["margin"].fillna(0),
            ls="",
            ms=3,
            elinewidth=0.6,
            **style,
        )
        if arm in bands:
            flops, band = bands[arm]
            _trend(axes, flops, band, its["flops"].max(), style["color"])
            if flops[-1] > its["flops"].max():
                axes.plot(flops[-1], band[0, -1], markerfacecolor="white", markersize=4, **style)
        name = labels.arm(arm) + " (no forecast)" * (arm not in bands)
        entries[name] = Line2D([], [], ls="", ms=4, **style)
    for axes, metric in zip(panels, metrics.values(), strict=True):
        if (end := max((flops[-1] for flops, _ in bands.values()), default=0)) > 0:
            axes.axvline(measured["flops"].max(), color="0.5", linewidth=0.8, linestyle=":")
        axes.set(xlabel="Pretraining FLOPs", ylabel=canvas.literal(labels.metric(metric)))
        canvas.tick_at(axes, [*measured["flops"], end] if end else measured["flops"])
    canvas.add_legend(figure, entries | _forecast_entries() if bands else entries, columns=4)
    canvas.add_remark(figure, remark)
    return figure


def _trend(
    axes: Axes, flops: Float[np.ndarray, " budgets"], band: Band, largest: float, colour: str
) -> None:
    for part, style in ((flops <= largest, "-"), (flops >= largest, "--")):
        axes.plot(flops[part], band[0, part], style, color=colour, linewidth=1)
    beyond = flops >= largest
    axes.fill_between(flops[beyond], *band[1:, beyond], color=colour, alpha=0.15, linewidth=0)


def _forecast_entries() -> dict[str, Any]:
    return {
        "forecast": Line2D([], [], color="0.3", linestyle="--"),
        "its 95% interval": Patch(color="0.3", alpha=0.15, linewidth=0),
    }


def _dot(colour: Any) -> Line2D:
    return Line2D([], [], color=colour, marker="o", markersize=4, linestyle="")

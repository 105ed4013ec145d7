"""What every figure shares: its panels, its colours, and files that come out the same each time."""

import io
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from isoflop.analysis.terms import flops_text

T = TypeVar("T", bound=Hashable)

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ as well.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>PX*"
_MOST_TICKS = 6
_METADATA_WITHOUT_DATE: dict[str, Any] = {
    "png": {},
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
}
KINDS = tuple(_METADATA_WITHOUT_DATE)


class _Figure(Figure):
    """Shows itself in a notebook without pyplot, whose global state a library should not touch."""

    def _repr_png_(self) -> bytes:
        return rendered(self, "png")


def panels(titles: Iterable[str], share_y: bool = False) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its axes: a panel with a logarithmic x axis for each title."""
    titles = list(titles)
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = math.ceil(len(titles) / columns)
    size = (max(4.4 * columns, 6), 3.3 * rows + 0.9)
    figure = _Figure(figsize=size, dpi=120, layout=ConstrainedLayoutEngine(hspace=0.08))
    FigureCanvasAgg(figure)
    for number, title in enumerate(titles, start=1):
        first = figure.axes[0] if share_y and figure.axes else None
        axes = figure.add_subplot(rows, columns, number, xscale="log", sharey=first)
        axes.set_title(literal(title), fontsize=11)
        axes.grid(alpha=0.25, linewidth=0.5)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def styles(names: Iterable[T]) -> dict[T, dict[str, Any]]:
    """Returns a colour and a marker for each name, as keywords for `plot`."""
    both = zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    return {
        name: {"color": colour, "marker": marker}
        for name, (colour, marker) in zip(dict.fromkeys(names), both, strict=False)
    }


def shades(budgets: Iterable[float]) -> dict[float, Any]:
    """Returns a colour for each budget, from light to dark so that the order shows in grey too."""
    ordered, scale = sorted(set(budgets)), matplotlib.colormaps["viridis"]
    return {b: scale(0.8 * (1 - n / max(len(ordered) - 1, 1))) for n, b in enumerate(ordered)}


def tick_at(axes: Axes, places: Iterable[float]) -> None:
    """Puts x ticks at `places` if they are few and well apart, and at round numbers otherwise."""
    ticks = sorted(set(places))
    width = math.log(ticks[-1] / ticks[0]) if ticks else 0
    apart = all(math.log(b / a) > width / 8 for a, b in itertools.pairwise(ticks))
    low, high = axes.dataLim.intervalx
    if 0 < low <= high < 1.2 * low:  # A lone point gives the axis no width.
        axes.set_xlim(low / 2, high * 2)
    if 0 < len(ticks) <= _MOST_TICKS and apart:
        axes.set_xticks(ticks)
    else:
        low, high = axes.get_xlim()
        steps = (1,) if high > 300 * low else (1, 2, 5) if high > 4 * low else range(1, 10)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=list(steps), numticks=_MOST_TICKS + 2))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:.3g}" if 0.01 <= x < 1000 else flops_text(x))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def add_legend(figure: Figure, entries: dict[str, Any], columns: int = 2) -> None:
    if entries:
        figure.legend(
            entries.values(), map(literal, entries), loc="outside lower center", ncols=columns,
            frameon=False, fontsize=9,
        )  # fmt: skip


def add_remark(figure: Figure, remark: str) -> None:
    if remark:
        figure.suptitle(literal(remark), fontsize=9, color="0.35", wrap=True)


def literal(text: str) -> str:
    """Escapes dollar signs, which Matplotlib would read as mathematics."""
    return text.replace("$", r"\$")


def fix_layout(figure: Figure) -> None:
    """Computes the layout once and fixes it. Each save would otherwise compute it again."""
    if isinstance(engine := figure.get_layout_engine(), ConstrainedLayoutEngine):
        engine.execute(figure)
        figure.set_layout_engine(None)


def rendered(figure: Figure, kind: str) -> bytes:
    """Returns the bytes of a "png", "svg" or "pdf" file, which are the same on every run."""
    image = io.BytesIO()
    # Publishers refuse Type 3 fonts, and the salt keeps an SVG's ids the same on each run.
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "isoflop"}):
        figure.savefig(image, format=kind, dpi=160, metadata=_METADATA_WITHOUT_DATE[kind])
    return image.getvalue()

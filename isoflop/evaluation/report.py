"""Writes a study's figure, summary and page, from its results alone."""

import base64
import dataclasses
import importlib.resources
import io
import math
from collections.abc import Sequence
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from etils import epath

from isoflop import storage
from isoflop.evaluation import verdicts
from isoflop.evaluation.figure import plot
from isoflop.evaluation.statistics import Estimate, Point, summarise

FORMAT_VERSION = 1
FIGURE_NAME = "score_vs_flops"
PAGE_NAME = "report.html"

COLUMNS = ("arm", "model", "FLOPs", "seeds", "score", "gain over no pretraining")


@dataclasses.dataclass(frozen=True)
class Report:
    """What the page and the terminal both show. `tables` maps a title to rows under COLUMNS."""

    tables: dict[str, list[tuple[str, ...]]]
    findings: list[str]
    caveats: list[str]


def write_report(folder: epath.Path, results: pd.DataFrame, notes: Sequence[str] = ()) -> Report:
    points = summarise(results)
    report = Report(
        _tables(points), list(verdicts.findings(points)), [*verdicts.caveats(points), *notes]
    )

    figure, images = plot(results), {}
    undated: dict[str, dict[str, Any]] = {
        "png": {},
        "svg": {"Date": None},
        "pdf": {"CreationDate": None},
    }
    for kind, metadata in undated.items():
        image = io.BytesIO()
        # Publishers refuse Type 3 fonts, and the salt keeps an SVG's ids the same on each run.
        with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": FIGURE_NAME}):
            figure.savefig(image, format=kind, dpi=160, metadata=metadata)
        images[kind] = image.getvalue()
        storage.write_atomically(folder / f"{FIGURE_NAME}.{kind}", images[kind])

    summary = {
        "format_version": FORMAT_VERSION,
        "points": [_as_json(point, points) for point in points],
        "findings": report.findings,
        "caveats": report.caveats,
    }
    storage.write_json(folder / "summary.json", summary)

    template = importlib.resources.files(__package__).joinpath(PAGE_NAME).read_text("utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        report=report, columns=COLUMNS, figure=base64.b64encode(images["svg"]).decode()
    )
    storage.write_atomically(folder / PAGE_NAME, page)
    return report


def _tables(points: Sequence[Point]) -> dict[str, list[tuple[str, ...]]]:
    tables: dict[str, list[tuple[str, ...]]] = {}
    for point in points:
        tables.setdefault(f"{verdicts.task_title(point)}: {point.metric}", []).append((
            point.arm,
            point.model,
            verdicts.flops_text(point.flops),
            str(point.seeds),
            verdicts.score_text(point),
            verdicts.gain_text(verdicts.gain(point, points)),
        ))  # fmt: skip
    return tables


def _as_json(point: Point, points: Sequence[Point]) -> dict[str, Any]:
    def interval(estimate: Estimate | None) -> dict[str, float] | None:
        if estimate is None or math.isnan(estimate.mean):
            return None
        mean, margin = estimate.mean, estimate.margin
        return {"estimate": mean, "low": mean - margin, "high": mean + margin}

    intervals = {"score": interval(point.score), "gain": interval(verdicts.gain(point, points))}
    return dataclasses.asdict(point) | intervals

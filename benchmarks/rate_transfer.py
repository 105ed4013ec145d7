"""Sweeps the learning rate at several widths, under muP and the standard parametrisation.

python -m benchmarks.rate_transfer out/rates --corpus=corpus --optimizer=adamw

The narrowest model is the base. Each run's held-out loss is appended to rate_transfer.csv, so the
same command resumes, and more rates or seeds add to it. The figure is rate_transfer.png.
"""

import argparse
import collections
import csv
import dataclasses
import itertools
import pathlib
import time

import numpy as np
import pandas as pd

import isoflop
from isoflop import models, objectives
from isoflop.analysis.figures import canvas
from isoflop.cli import runtime
from isoflop.training.trajectory import trajectory
from isoflop.workflows import options

OPTIMIZERS = {
    "adamw": isoflop.AdamW(b2=0.95),
    "adafactor": isoflop.Adafactor(),
    "muon": isoflop.Muon(b2=0.95),
    "lamb": isoflop.Lamb(b2=0.95),
}
KINDS = ("muP", "standard")
# Runs that differ in these are not drawn together.
SIZE = ("corpus", "base", "steps", "batch_size", "length", "vocabulary_size")
COLUMNS = (*SIZE, "optimizer", "parametrisation", "width", "log2_rate", "seed", "loss", "seconds")


def model_of(kind: str, width: int, base: int) -> models.TransformerConfig:
    """`tiny`, with heads of 8. At the base the two kinds are one model, and share their runs."""
    small = models.preset(
        "tiny", hidden_size=base, num_heads=base // 8, head_size=8, mlp_size=2 * base
    )
    is_standard = kind == "standard" or width == base
    return (small if is_standard else models.parametrised(small)).scaled(width / base)


def sweep(flags: argparse.Namespace, file: pathlib.Path) -> None:
    size = [getattr(flags, name) for name in SIZE]
    done = {tuple(row[:-2]) for row in csv.reader(file.read_text().splitlines())}
    for width, kind in itertools.product(sorted(flags.widths), KINDS):
        if (kind, width) == ("muP", flags.base):
            continue
        job = options.pretraining_job(
            objectives.CausalLanguageModel(), model=model_of(kind, width, flags.base),
            corpus=flags.corpus, vocabulary_size=flags.vocabulary_size, steps=flags.steps,
            optimizer=OPTIMIZERS[flags.optimizer], batch_size=flags.batch_size,
            feature_lengths={"inputs": flags.length}, eval_period=flags.steps,
        )  # fmt: skip
        run = None
        for seed, power in itertools.product(flags.seeds, flags.log2_rates):
            key = (*size, flags.optimizer, kind, width, power, seed)
            if tuple(map(str, key)) in done:
                continue
            started, run = time.monotonic(), run or job.plan(*job.open_corpus())
            schedule = isoflop.LinearDecay(peak=2.0**power)
            training = dataclasses.replace(run.training, schedule=schedule, seed=seed)
            (params,) = collections.deque(
                trajectory(dataclasses.replace(run, training=training)), 1
            )
            loss = run.validate(run.steps, params)["validation_loss"]
            row = (*key, f"{loss:.4f}", f"{time.monotonic() - started:.1f}")
            with file.open("a", newline="") as results:
                csv.writer(results, lineterminator="\n").writerow(row)
            print(*row[len(SIZE) :], flush=True)


def draw(flags: argparse.Namespace, file: pathlib.Path) -> None:
    """Draws the mean loss over the seeds, with a star at each width's best rate."""
    table = pd.read_csv(file, dtype={"corpus": str}).fillna({"loss": np.inf})
    table = table[(table[list(SIZE)] == [getattr(flags, name) for name in SIZE]).all(axis=1)]
    cases = list(itertools.product(table["optimizer"].unique(), KINDS))
    figure, panels = canvas.panels([f"{name}, {kind}" for name, kind in cases], share_y=True)
    shades, legend = canvas.shades(table["width"]), {}
    for axes, (name, kind) in zip(panels, cases, strict=True):
        is_shown = (table["parametrisation"] == kind) | (table["width"] == flags.base)
        for width, rows in table[is_shown & (table["optimizer"] == name)].groupby("width"):
            loss = rows.groupby("log2_rate")["loss"].mean()
            (legend[f"width {width}"],) = axes.plot(2.0**loss.index, loss, ".-", c=shades[width])
            axes.plot(2.0 ** loss.idxmin(), loss.min(), "*", color=shades[width], ms=13)
            edge = ", at the grid's edge" * (loss.idxmin() in loss.index[[0, -1]])
            print(f"{name}, {kind}, width {width}: {loss.min():.3f} at 2^{loss.idxmin()}{edge}")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="peak learning rate", ylabel="held-out loss")
    canvas.add_legend(figure, legend, columns=len(legend))
    file.with_suffix(".png").write_bytes(canvas.rendered(figure, "png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=pathlib.Path)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64, 128, 256])
    parser.add_argument("--log2_rates", type=int, nargs="+", default=range(-9, -2))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--vocabulary_size", type=int, default=512)
    flags = parser.parse_args()
    flags.base = min(flags.widths)
    if any(width % 8 for width in flags.widths):
        parser.error("Widths must be multiples of 8, the size of a head.")

    runtime.set_up()
    flags.output.mkdir(parents=True, exist_ok=True)
    if not (file := flags.output / "rate_transfer.csv").exists():
        file.write_text(",".join(COLUMNS) + "\n")
    sweep(flags, file)
    draw(flags, file)


if __name__ == "__main__":
    main()

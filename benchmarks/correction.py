"""Trains a small tagger in GECToR's three stages, and a rewriter of like size, and scores both.

python -m benchmarks.correction DATA_DIR OUTPUT CLEAN_TEXT...
"""

import argparse
import functools
import pathlib
import statistics
import time

from etils import epath

from isoflop.cli import main as cli
from isoflop.cli import terminal
from isoflop.contrib.gec.annotated import changes_in, read_annotated
from isoflop.contrib.gec.correcting import correct_with
from isoflop.contrib.gec.corrector import Corrector, taggers_of
from isoflop.contrib.gec.datasets import Corrections
from isoflop.contrib.gec.edits.tag_vocabulary import commonest_tags, coverage
from isoflop.contrib.gec.head import Tweaks
from isoflop.contrib.gec.maxmatch import Words
from isoflop.contrib.gec.metrics import METRICS, Target, edit_scores
from isoflop.contrib.gec.rows import tag_counts
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.tasks.catalog import Catalog
from isoflop.tasks.sources import open_store
from isoflop.training.checkpointing.checkpoints import Checkpoint

MODEL = "google/bert_uncased_L-2_H-128_A-2"
# The vocabulary is uncased, so the model could not see an error of case.
SYNTHETIC = {
    "Corrections.sentences": 120_000, "Corrections.most_words": 26,
    "Corrections.weights": {"case": 0}, "TASK_FEATURE_LENGTHS": {"inputs": 32, "targets": 32},
    "DROPOUT_RATE": 0,
}  # fmt: skip
REAL = {"TASK_FEATURE_LENGTHS": {"inputs": 48, "targets": 48}, "BATCH_SIZE": 32}
# For each run: where it starts, its stage, and what differs from the stage's gin file.
RUNS = {
    "stage1": ("imported", 1, SYNTHETIC | {
        "FineTuning.num_tags": 1000, "BATCH_SIZE": 64, "TRAIN_STEPS": 3600, "LEARNING_RATE": 1.5e-3,
        "FineTuning.frozen_share": 0.02,
    }),
    "stage2": ("stage1", 2, REAL | {"LEARNING_RATE": 2e-4, "TRAIN_EPOCHS": 3}),
    "stage3": ("stage2", 3, REAL | {"LEARNING_RATE": 1e-4, "TRAIN_EPOCHS": 1}),
    "rewriter1": ("imported", 1, SYNTHETIC | {
        "FineTuning.view": "text", "BATCH_SIZE": 16, "TRAIN_STEPS": 1200, "LEARNING_RATE": 2e-3,
    }),
    "rewriter2": ("rewriter1", 2, REAL | {
        "BATCH_SIZE": 16, "TRAIN_STEPS": 150, "LEARNING_RATE": 5e-4,
    }),
}  # fmt: skip
CONLL = "gec/conll14/conll14-test.m2"
BATCH, TIMED_SENTENCES, ROUNDS = 64, 256, 3


def isoflop(*words: object) -> None:
    if status := cli.run(list(map(str, words))):
        raise SystemExit(status)


def train(data: pathlib.Path, output: pathlib.Path, clean_text: list[str]) -> None:
    if not (output / "imported").exists():
        isoflop("import", MODEL, f"--output={output}/imported")
    for name, (start, stage, macros) in RUNS.items():
        macros = macros | {"INITIAL_CHECKPOINT_PATH": str(output / start), "DATA_DIR": str(data)}
        macros |= {"MODEL_DIR": str(output / name), "CHECKPOINT_PERIOD": 1000}
        macros |= {"Corrections.clean_text": clean_text} if stage == 1 else {}
        flags = [f"--gin.{macro}={value!r}" for macro, value in macros.items()]
        before = time.process_time()
        isoflop("train", f"--gin_file=runs/finetune_gec_{stage}.gin", *flags)
        terminal.say(f"{name} took {time.process_time() - before:.0f} CPU-seconds.")


def read(file: pathlib.Path) -> tuple[list[Words], list[Target]]:
    sentences = list(read_annotated(epath.Path(file), ReadWarnings()))
    return [one.source for one in sentences], [one.as_target() for one in sentences]


def scored(targets: list[Target], corrected: list[Words], *names: str) -> list[str]:
    texts = list(map(" ".join, corrected))
    scores = edit_scores(targets, texts)
    return [f"{scores[n] if n in scores else METRICS[n](targets, texts):.1f}" for n in names]


def score(data: pathlib.Path, output: pathlib.Path) -> None:
    """The tweaks are chosen on JFLEG's test set, and nothing on CoNLL-2014."""
    sources, conll = read(data / CONLL)
    held_out, jfleg = read(data / "gec/jfleg/test.src")
    names, rows = ("precision", "recall", "f05"), []
    for stage in ("stage1", "stage2", "stage3"):
        corrector = Corrector(taggers_of([Checkpoint.find(output / stage)]), BATCH)
        gleu = scored(jfleg, corrector.correct(held_out, Tweaks()), "gleu")
        for number, corrected in enumerate(corrector.passes(sources, Tweaks()), start=1):
            rows.append(
                [stage, str(number), *scored(conll, corrected, *names), *gleu * (number == 5)]
            )
    tweaks, _ = corrector.best_tweaks(jfleg, 5)
    rows.append([str(tweaks), "5", *scored(conll, corrector.correct(sources, tweaks), *names)])
    rewrite = correct_with([str(output / "rewriter2")], BATCH, {})
    rows.append(["rewriter", "", *scored(conll, list(rewrite(sources)), *names)])
    terminal.print_table("CoNLL-2014", ("model", "passes", *names, "JFLEG's GLEU"), rows)


def cover(data: pathlib.Path, output: pathlib.Path, clean_text: list[str]) -> None:
    """With the tags that stage 1 chooses. `isoflop gec coverage` counts in files alone."""
    prefix, vocabulary = "Corrections.", Checkpoint.find(output / "imported").vocabulary
    options = {k.removeprefix(prefix): v for k, v in SYNTHETIC.items() if k.startswith(prefix)}
    catalog = Catalog(str(data), corrections=Corrections(clean_text=clean_text, **options))
    seen = [
        tag_counts(open_store(catalog.task(name), "train", vocabulary)["changes"])
        for name in ("gec_synthetic", "gec_conll14")
    ]
    needed = changes_in(read_annotated(epath.Path(data / CONLL), ReadWarnings()))
    chosen = (commonest_tags(seen, size) for size in (100, 1000, 5000))
    rows = [(f"{len(tags):,}", f"{coverage(tags, needed):.1f}%") for tags in chosen]
    terminal.print_table("The share of CoNLL-2014's changes", ("tags", "covered"), rows)


def compare_speed(data: pathlib.Path, output: pathlib.Path) -> None:
    """The models take turns, after a round that compiles. CPU time is of all threads."""
    sentences = read(data / CONLL)[0][:TIMED_SENTENCES]
    tagger, rewriter = (
        functools.partial(correct_with, [str(output / name)], BATCH)
        for name in ("stage3", "rewriter2")
    )
    models = {
        "tagger, 1 pass": tagger({"iterations": 1}), "tagger, 5 passes": tagger({}),
        "rewriter, greedy": rewriter({}), "rewriter, 4 beams": rewriter({}, 4),
    }  # fmt: skip
    words = {name: sum(map(len, correct(sentences))) for name, correct in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, correct in models.items():
            before = time.process_time()
            correct(sentences)
            seconds[name].append(time.process_time() - before)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    rows = [
        (name, f"{median:.2f}", f"{median / medians['tagger, 5 passes']:.1f}", f"{words[name]:,}")
        for name, median in medians.items()
    ]
    title = f"{len(sentences)} sentences of {sum(map(len, sentences)):,} words"
    terminal.print_table(title, ("model", "CPU-seconds", "ratio", "words out"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("output", type=pathlib.Path, help="finished runs here are kept")
    parser.add_argument("clean_text", nargs="+", help="files of good English")
    arguments = parser.parse_args()
    train(arguments.data, arguments.output, arguments.clean_text)
    cover(arguments.data, arguments.output, arguments.clean_text)
    score(arguments.data, arguments.output)
    compare_speed(arguments.data, arguments.output)


if __name__ == "__main__":
    main()

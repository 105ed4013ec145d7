"""Times tokenising a table of short rows against corpora of its text, and at ten times the rows.

    python -m benchmarks.tables SENTENCES --vocabulary=words.model

SENTENCES has one on each line. They are repeated as needed, and labelled at random. Times are CPU
seconds of all threads, from the files to a token store, and each is the best of several rounds.
"""

import argparse
import csv
import itertools
import json
import os
import pathlib
import random
import tempfile
import time
from collections.abc import Sequence

from isoflop.cli import runtime, terminal
from isoflop.data.vocabulary import Vocabulary
from isoflop.data.workers import Workers
from isoflop.tasks import preparation
from isoflop.tasks.catalog import Catalog

_SENTENCES_A_DOCUMENT = 40


def write(folder: pathlib.Path, sentences: Sequence[str]) -> dict[str, pathlib.Path]:
    """Returns each contender's folder. The first is the reference."""
    chance, size = random.Random(0), _SENTENCES_A_DOCUMENT
    rows = [{"text": text, "label": chance.choice(["pos", "neg"])} for text in sentences]
    long = [{"text": " ".join(sentences[n : n + size])} for n in range(0, len(sentences), size)]
    contents = {
        "corpus, a sentence a document": ("jsonl", [{"text": text} for text in sentences]),
        f"corpus, {size} sentences a document": ("jsonl", long),
        "table, CSV": ("csv", rows),
        "table, JSON Lines": ("jsonl", rows),
    }
    folders = {}
    for name, (suffix, records) in contents.items():
        (own := folders.setdefault(name, folder / str(len(folders)))).mkdir()
        for split, part in (("train", records), ("validation", records[:1])):
            with (own / f"{split}.{suffix}").open("w", encoding="utf-8", newline="") as file:
                if suffix == "csv":
                    csv.writer(file).writerows([part[0].keys(), *(row.values() for row in part)])
                else:
                    file.writelines(json.dumps(record) + "\n" for record in part)
    return folders


def seconds(name: str, folder: pathlib.Path, vocabulary: Vocabulary) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ISOFLOP_CACHE_DIR"] = cache
        started, names = time.process_time(), (str(folder),)
        task, corpus = (names, None) if name.startswith("table") else (None, names)
        source = Catalog().named_or_corpus(task, corpus)
        preparation.store_of(source, "train", vocabulary, Workers(1))
        return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("sentences", type=pathlib.Path)
    parser.add_argument("--vocabulary", required=True)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    runtime.set_up()
    vocabulary = Vocabulary.load(given.vocabulary)
    lines = list(filter(None, map(str.strip, given.sentences.read_text("utf-8").split("\n"))))
    times: dict[str, list[float]] = {}
    for rows in (given.rows, 10 * given.rows):
        with tempfile.TemporaryDirectory() as folder:
            sentences = list(itertools.islice(itertools.cycle(lines), rows))
            folders = write(pathlib.Path(folder), sentences)
            rounds = [
                [seconds(name, own, vocabulary) for name, own in folders.items()]
                for _ in range(given.rounds)
            ]
        for name, own in zip(folders, zip(*rounds, strict=True), strict=True):
            times.setdefault(name, []).append(min(own))
    short, long, *_ = (own[1] for own in times.values())
    table = [
        (
            name,
            f"{few:.2f}",
            f"{many:.2f}",
            f"{many / few:.1f}×",
            f"{many / short:.2f}×",
            f"{many / long:.2f}×",
        )
        for name, (few, many) in times.items()
    ]
    sizes = f"{given.rows:,} rows", f"{10 * given.rows:,} rows"
    titles = ("", *sizes, "growth", "of the first", "of the second")
    terminal.print_table("CPU seconds to tokenise", titles, table)


if __name__ == "__main__":
    main()

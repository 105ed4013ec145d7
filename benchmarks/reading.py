"""How time and memory grow with a corpus, and what happens at the readers' limits.

    python -m benchmarks.reading --megabytes=200 --tokenise

Each case runs in a process of its own, with 4 GB of address space.
"""

import argparse
import itertools
import json
import multiprocessing
import pathlib
import random
import resource
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import xopen
from etils import epath

from isoflop.data.readers import delimited, json_files, text_files
from isoflop.data.tokenizers.vocabulary_training import VocabularyRecipe, train_vocabulary
from isoflop.errors import UserError
from isoflop.tasks import parts
from isoflop.tasks.text_corpus import Corpus

FORMATS = ("txt", "jsonl", "jsonl.zst", "csv", "tsv", "parquet", "arrow")

_CAP = 4 * 10**9
_MILLION = "many words, and \N{GRINNING FACE} " * (10**6 // 18)  # Python stores it at 4 bytes each.


def documents() -> Iterator[str]:
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(5000)]
    sentences = [" ".join(chance.choices(words, k=17)) + "." for _ in range(5000)]
    while True:
        yield " ".join(chance.choices(sentences, k=10))


def write_corpus(file: pathlib.Path, megabytes: float) -> None:
    texts = itertools.islice(documents(), int(megabytes * 1000))
    if file.suffix in (".parquet", ".arrow"):
        import pyarrow
        import pyarrow.parquet

        schema = pyarrow.schema({"text": pyarrow.string()})
        new = pyarrow.ipc.new_stream if file.suffix == ".arrow" else pyarrow.parquet.ParquetWriter
        with new(str(file), schema) as writer:
            while batch := list(itertools.islice(texts, 1000)):
                writer.write_table(pyarrow.table({"text": batch}))
    elif ".jsonl" in file.name:
        write_text(file, (json.dumps({"text": text}) + "\n" for text in texts))
    elif file.suffix == ".txt":
        write_text(file, (f"{text}\n\n" for text in texts))
    else:
        between = "," if file.suffix == ".csv" else "\t"
        rows = (f"{number}{between}{text}\n" for number, text in enumerate(texts))
        write_text(file, itertools.chain([f"id{between}text\n"], rows))


def write_text(file: pathlib.Path, pieces: Iterable[str]) -> None:
    with xopen.xopen(file, "w", threads=0) as out:
        out.writelines(pieces)


def at_the_limits() -> Iterator[tuple[str, str, Iterable[str]]]:
    """What each case is, its file's name, and its text."""
    for what, name, before, after, limit in (
        ("a line", "line.txt.zst", "", "\n", text_files.MAX_LINE_CHARACTERS),
        ("a line of JSON", "a.jsonl.zst", '{"text": "', '"}\n', json_files.MAX_DOCUMENT_CHARACTERS),
        ("a JSON list", "a.json.zst", '[{"text": "', '"}]', json_files.MAX_DOCUMENT_CHARACTERS),
        ("a cell", "cell.csv.zst", 'text\n"', '"\n', delimited.MAX_CELL_CHARACTERS),
    ):
        for millions in (limit // 10**6, 3 * limit // 10**6):
            yield f"{what} of {millions} million", name, [before, *[_MILLION] * millions, after]


def measured(file: pathlib.Path, model: bytes | None) -> tuple[float, float, str]:
    """The CPU seconds, the peak in megabytes, and whether it was read."""
    resource.setrlimit(resource.RLIMIT_AS, (_CAP, _CAP))
    start, corpus, outcome = time.process_time(), Corpus([str(file)]), "read"
    try:
        if model:
            with tempfile.TemporaryDirectory() as folder:
                parts.tokenise("train", model, parts.Part(corpus, epath.Path(folder)))
        else:
            sum(1 for _ in corpus.read("train", text_files.ReadWarnings()))
    except UserError as error:
        outcome = f"refused: {str(error).removeprefix(str(file))[:70]}"
    # Unlike getrusage's, this peak is not handed down from the parent.
    status = pathlib.Path("/proc/self/status").read_text()
    return time.process_time() - start, int(status.split("VmHWM:")[1].split()[0]) / 1e3, outcome


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reading", description=__doc__)
    parser.add_argument("--megabytes", type=float, default=20, help="and then ten times that")
    parser.add_argument("--formats", nargs="*", default=FORMATS, choices=FORMATS)
    parser.add_argument("--tokenise", action="store_true", help="and do not only read")
    parser.add_argument("--limits", action=argparse.BooleanOptionalAction, default=True)
    given = parser.parse_args()
    sample = [(itertools.islice(documents(), 300), 1.0)]
    model = train_vocabulary(sample, VocabularyRecipe(2000)).model if given.tokenise else None

    def report(what: str, file: pathlib.Path) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak, outcome = process.submit(measured, file, model).result()
        print(f"{what:32}{seconds:8.2f} CPU s{peak:8,.0f} MB  {outcome}", flush=True)
        file.unlink()

    with tempfile.TemporaryDirectory() as folder:
        for name, times in itertools.product(given.formats, (1, 10)):
            write_corpus(file := pathlib.Path(folder, f"a.{name}"), given.megabytes * times)
            report(f"{name}, {given.megabytes * times:g} MB", file)
        for what, name, pieces in at_the_limits() if given.limits else ():
            write_text(file := pathlib.Path(folder, name), pieces)
            report(what, file)


if __name__ == "__main__":
    main()

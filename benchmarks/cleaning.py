"""Times `clean` and `prepare`. docs/cleaning.md has the figures, and what each contender does.

    python -m benchmarks.cleaning peers 'crawl/*.wet.gz' --bad_words=en.txt
    python -m benchmarks.cleaning tokenise corpus.jsonl.gz --vocabulary=words.model
    python -m benchmarks.cleaning scale 'crawl/*.wet.gz' --bad_words=en.txt --vocabulary=words.model

`peers` needs the extras beam, langdetect and cleaning-peers. Nothing is downloaded.
"""

import argparse
import contextlib
import dataclasses
import gzip
import itertools
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import psutil
from etils import epath

from isoflop.corpus.cleaning import crawl, lists, reading
from isoflop.corpus.cleaning.job import Cleaning
from isoflop.corpus.cleaning.page import Page
from isoflop.corpus.cleaning.rules import Rules, filter_text
from isoflop.data.readers import documents
from isoflop.data.readers.documents import Document
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.sentences import split_sentences
from isoflop.data.vocabulary import Vocabulary
from isoflop.data.workers import Workers
from isoflop.tasks import preparation
from isoflop.tasks.text_corpus import Corpus

os.environ |= {"NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}


@contextlib.contextmanager
def new_folder() -> Iterator[epath.Path]:
    """It is also the cache, so that nothing is found done."""
    with tempfile.TemporaryDirectory() as name:
        os.environ["ISOFLOP_CACHE_DIR"] = f"{name}/cache"
        yield epath.Path(name)


def cpu_seconds(own: bool = True) -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return children.ru_utime + children.ru_stime + own * time.process_time()


def race(contenders: dict[str, Callable[[], int]], amount: int, unit: str, rounds: int) -> None:
    """They take turns, and each one's best round counts. The first is the reference."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    results = {}
    for _, (name, contender) in itertools.product(range(rounds), contenders.items()):
        wall, cpu = time.perf_counter(), cpu_seconds()
        results[name] = contender()
        times[name].append((time.perf_counter() - wall, cpu_seconds() - cpu))
    our_wall, our_cpu = min(next(iter(times.values())))
    for name, (wall, cpu) in zip(times, map(min, times.values()), strict=True):
        print(
            f"{name:40}{amount / wall:11,.0f} {unit}/s {wall / our_wall:5.1f}× the time "
            f"{cpu / our_cpu:5.1f}× the CPU time, giving {results[name]:,}"
        )


def read_all(pattern: str) -> list[Document]:
    files = documents.find_files([pattern], documents.SUFFIXES | reading.WET_SUFFIXES)
    return [page for file in files for page in reading.read_documents(file, ReadWarnings(), 2**24)]


def sentences_of(text: str) -> list[str]:
    return [sentence for line in text.splitlines() for sentence in split_sentences(line)]


def by_isoflop(pattern: str, rules: Rules) -> int:
    with new_folder() as folder:
        stats = crawl.clean([pattern], folder, Cleaning(rules), Workers(1))
    return sum(kept["pages"] for kept in stats["kept"].values())


def the_builder(pattern: str, words: list[str]) -> Callable[[], int]:
    """Its functions in its order, with dicts where it has Beam regroup."""
    from tensorflow_datasets.text import c4_utils as c4

    c4._SENTENCE_TOKENIZER = types.SimpleNamespace(tokenize=sentences_of)
    clean, has_no_bad_word = c4.get_clean_page_fn(), c4.get_badwords_filter_fn({"en": words})
    count = c4.get_counter_inc_fn("dedupe-lines")

    def run() -> int:
        read = (p for file in documents.find_files([pattern]) for p in c4.split_wet_file(str(file)))
        by_url = {page.normalized_url: page for page in filter(c4.is_valid_length, read)}
        pages = [cleaned for page in by_url.values() for cleaned in clean(page)]
        pages.sort(key=lambda page: c4._hash_text(page.url), reverse=True)
        owners = dict(pair for page in pages for pair in c4._emit_url_to_lines(page))
        joined = {page.url: {"pages": [page], "lines": []} for page in pages}
        for line, url in owners.items():
            joined[url]["lines"].append(line)
        pages = [p for item in joined.items() for p in c4._remove_lines_from_text(item, count, 3)]
        return sum(has_no_bad_word(p) for page in pages for p in c4.detect_english(page))

    return run


def datatrove(pages: list[Document], words: list[str], our_splitter: bool) -> Callable[[], int]:
    """Its C4 filters at C4's settings, with CLD2, on pages that are in memory already."""
    from datatrove import data
    from datatrove.pipeline import filters
    from datatrove.utils.word_tokenizers import WordTokenizer

    class OurSplitter(WordTokenizer):
        sent_tokenize = word_tokenize = None

        def span_tokenize(self, line: str) -> list[tuple[int, int]]:
            ends = itertools.accumulate(map(len, split_sentences(line)), initial=0)
            return list(itertools.pairwise(ends))

    bad_words, rules = filters.C4BadWordsFilter(), Rules()
    listed = "|".join(map(re.escape, words))  # As it would compile the list that it downloads.
    bad_words._badwords_regex["en"] = re.compile(rf"(?:\W|^)({listed})(?:\W|$)")
    splitter = OurSplitter() if our_splitter else "eng"
    steps = [
        filters.C4QualityFilter(min_num_sentences=3, min_words_per_line=5, language=splitter),
        filters.LambdaFilter(lambda page: bool(filter_text(Page(page.text), rules).text)),
        bad_words,
    ]

    def run() -> int:
        stream = (data.Document(page.text, page.url) for page in pages)
        for step in steps:
            stream = step.run(stream)
        return sum(1 for _ in stream)

    return run


def peers(pattern: str, bad_words: str, **_: object) -> None:
    pages, words = read_all(pattern), list(lists.entries(epath.Path(bad_words)))
    rules = Rules(bad_words=bad_words)
    faithful = dataclasses.replace(rules, detector="langdetect")
    contenders = {
        "isoflop": lambda: by_isoflop(pattern, rules),
        "isoflop, langdetect": lambda: by_isoflop(pattern, faithful),
        "c4_utils, langdetect": the_builder(pattern, words),
        "datatrove, CLD2": datatrove(pages, words, our_splitter=False),
        "datatrove, CLD2, our sentence splitter": datatrove(pages, words, our_splitter=True),
    }
    race(contenders, len(pages), "pages", rounds=7)


def tokenise(pattern: str, vocabulary: str, **_: object) -> None:
    """Both read 80 MB of the same documents from eight files, and use all cores."""
    from isoflop.tasks.seqio_bridge import seqio, tf

    texts = [" ".join(page.text.split()) for page in read_all(pattern)]
    texts *= -(-10_000_000 // sum(map(len, texts)))
    model = Vocabulary.load(vocabulary)

    def by_prepare() -> int:
        with new_folder():
            corpus = Corpus([f"{folder}/*.jsonl"])
            return preparation.store_of(corpus, "train", model)["tokens"].total

    def examples() -> Any:
        return task.get_dataset(None, "train", shuffle=False)

    def as_its_cache() -> int:
        tokens = 0
        with tf.io.TFRecordWriter(f"{folder}/cache.tfrecord") as writer:
            for example in examples().as_numpy_iterator():
                writer.write(seqio.dict_to_tfexample(example).SerializeToString())
                tokens += len(example["targets"])
        return tokens

    def through_python() -> int:
        return sum(len(example["targets"]) for example in examples().as_numpy_iterator())

    def inside_tensorflow() -> int:
        return int(examples().reduce(0, lambda n, example: n + tf.size(example["targets"])))

    with new_folder() as folder:
        for number in range(8):
            (folder / f"{number}.txt").write_text("\n".join(texts))
            lines = (json.dumps({"text": text}) for text in texts)
            (folder / f"c4-train.{number}.jsonl").write_text("\n".join(lines))
        task = seqio.Task(
            "text",
            seqio.TextLineDataSource({"train": f"{folder}/*.txt"}),
            preprocessors=[
                seqio.map_over_dataset(lambda text: {"targets": text}),
                seqio.preprocessors.tokenize,
            ],
            output_features={"targets": seqio.Feature(seqio.SentencePieceVocabulary(vocabulary))},
        )
        contenders = {
            "isoflop prepare": by_prepare,
            "seqio, written as its cache is": as_its_cache,
            "seqio, only read": through_python,
            "seqio, only counted in TensorFlow": inside_tensorflow,
        }
        race(contenders, sum(map(len, model.encode(texts))) * 8, "tokens", rounds=2)


def write_copies(pages: list[Document], folder: epath.Path, megabytes: int) -> None:
    """WET files of 50 MB. A copy's number is in its URL and its lines, so none is a duplicate."""
    copies = ((number, page) for number in itertools.count() for page in pages)
    for file in range(megabytes // 50):
        with (folder / f"{file}.warc.wet.gz").open("wb") as stored:
            size = 0
            while size < 50e6:
                number, page = next(copies)
                content = "\n".join(f"{number} {line}" for line in page.text.split("\n")).encode()
                header = (
                    f"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: http://{number}."
                    f"example/{hash(page)}\r\nContent-Length: {len(content)}\r\n\r\n"
                )
                record = header.encode() + content + b"\r\n\r\n"
                stored.write(gzip.compress(record, 1))
                size += len(record)


def measure(title: str, *arguments: object) -> None:
    """Runs the command. Its memory is the resident sets of all its processes together."""
    before, started, peak = cpu_seconds(own=False), time.perf_counter(), 0
    command = [sys.executable, "-m", "isoflop", *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{title} failed.")
    wall, cpu = time.perf_counter() - started, cpu_seconds(own=False) - before
    print(f"{title:20}{wall:7.1f} s {cpu:7.1f} CPU-s {peak / 1e9:6.2f} GB", flush=True)


def scale(pattern: str, bad_words: str, vocabulary: str, megabytes: list[int]) -> None:
    pages = read_all(pattern)
    for size in megabytes:
        with new_folder() as folder:
            write_copies(pages, folder, size)
            wet, clean = f"{folder}/*.wet.gz", folder / "clean"
            measure(
                f"clean {size} MB", "clean", wet, f"--output={clean}", f"--bad_words={bad_words}"
            )
            measure("  prepare its output", "prepare", clean, f"--gin.VOCABULARY={vocabulary}")


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (peers, tokenise, scale)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("pattern", help="real pages: a file, a folder or a glob")
    parser.add_argument("--bad_words")
    parser.add_argument("--vocabulary")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    chosen = vars(parser.parse_args())
    benchmarks[chosen.pop("benchmark")](**chosen)

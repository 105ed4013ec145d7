"""STS-B's score for a rule that only matches words, as a baseline for the flagship study.

python -m benchmarks.word_overlap DATA_DIR

A pair's similarity is the cosine of its two sets of words, each word weighted by its inverse
document frequency among the training sentences. No label is learned from.
"""

import argparse

from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer

from isoflop.data.dataset import Dataset
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.tasks.catalog import Catalog


def spearman(task: Dataset) -> float:
    training, scored = ([*task.read(split, ReadWarnings())] for split in ("train", "validation"))
    firsts, seconds = zip(*(example.texts for example in scored), strict=True)
    words = TfidfVectorizer(binary=True, token_pattern=r"\w+").fit([*firsts, *seconds]).vocabulary_
    # A word that training lacks is kept, with the highest weight.
    weights = TfidfVectorizer(binary=True, token_pattern=r"\w+", vocabulary=words)
    weights.fit(text for example in training for text in example.texts)
    cosines = weights.transform(firsts).multiply(weights.transform(seconds)).sum(axis=1).A1
    labels = [float(example.known_labels[0]) for example in scored]
    return 100 * stats.spearmanr(cosines, labels).statistic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    task = Catalog(data_dir=parser.parse_args().data).task("glue_stsb")
    assert isinstance(task, Dataset)
    print(f"{spearman(task):.1f}")


if __name__ == "__main__":
    main()

"""For extensions: what a data set is made of."""

from isoflop.data.dataset import Dataset, Declaration, Example, labelled
from isoflop.data.file_dataset import FileDataset
from isoflop.data.readers.documents import suffix
from isoflop.data.readers.parallel_files import read_together
from isoflop.data.readers.split_files import files_named_for, split_files
from isoflop.data.readers.text_files import GZIP_MARK, Encoding, ReadWarnings, read_lines
from isoflop.data.sentences import split_sentences
from isoflop.data.vocabulary import Vocabulary
from isoflop.metrics.labels import Grouped
from isoflop.metrics.metric import Metric, Units
from isoflop.storage import path_of
from isoflop.tasks.benchmarks.published import Published, Row, sizes
from isoflop.tasks.text_corpus import Corpus

__all__ = [
    "GZIP_MARK", "Corpus", "Dataset", "Declaration", "Encoding", "Example", "FileDataset",
    "Grouped", "Metric", "Published", "ReadWarnings", "Row", "Units", "Vocabulary",
    "files_named_for", "labelled", "path_of", "read_lines", "read_together", "sizes", "split_files",
    "split_sentences", "suffix",
]  # fmt: skip

"""A seqio Task that is streamed: write a sentence backwards."""

import pathlib

import seqio
import tensorflow as tf


def sentences(split, shuffle_files=False, seed=None):
    inputs = pathlib.Path("sentences.txt").read_text().splitlines()
    targets = [" ".join(reversed(sentence.split())) for sentence in inputs]
    return tf.data.Dataset.from_tensor_slices({"inputs": inputs, "targets": targets})


feature = seqio.Feature(seqio.SentencePieceVocabulary("words.model", extra_ids=100))

seqio.TaskRegistry.add(
    "reversals",
    source=seqio.FunctionDataSource(sentences, splits=["train", "validation"]),
    preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
    output_features={"inputs": feature, "targets": feature},
)

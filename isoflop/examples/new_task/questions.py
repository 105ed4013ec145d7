"""A new seqio Task, outside the package: is this a question? The sentences are generated."""

import itertools
import random

import seqio
import tensorflow as tf

PEOPLE = ["the director", "my friend", "this actor", "her mother", "the writer", "a child"]
AUXILIARIES = ["will", "can", "should", "might"]
ACTIONS = ["watch", "like", "remember", "finish", "understand"]
THINGS = ["the film", "this story", "the last scene", "that music", "the ending"]


def sentences(split: str, shuffle_files: bool = False, seed: int | None = None) -> tf.data.Dataset:
    parts = list(itertools.product(PEOPLE, AUXILIARIES, ACTIONS, THINGS))
    random.Random(0).shuffle(parts)
    inputs, targets = [], []
    for person, auxiliary, action, thing in parts[:450] if split == "train" else parts[450:]:
        inputs += [
            f"{auxiliary} {person} {action} {thing}",
            f"{person} {auxiliary} {action} {thing}",
        ]
        targets += ["question", "statement"]
    return tf.data.Dataset.from_tensor_slices({"inputs": inputs, "targets": targets})


# isoflop reads the text and tokenises it as each model needs, so any vocabulary will do here.
feature = seqio.Feature(seqio.ByteVocabulary())

seqio.TaskRegistry.add(
    "questions",
    source=seqio.FunctionDataSource(sentences, splits=["train", "validation"]),
    preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
    output_features={"inputs": feature, "targets": feature},
)

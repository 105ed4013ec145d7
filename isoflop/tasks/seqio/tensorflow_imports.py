"""TensorFlow, TFDS and seqio, kept off the network and the accelerators.

They take ten seconds to import, so modules that use this one are imported only when needed.
"""

# ruff: noqa: E402
from isoflop import storage

storage.avoid_metadata_server()

import seqio
import tensorflow as tf
import tensorflow_datasets as tfds

from isoflop.tasks.seqio.tensorflow_devices import hide_accelerators

hide_accelerators()

__all__ = ["seqio", "tf", "tfds"]

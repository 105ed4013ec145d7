"""Data sets that are read from files, without TensorFlow."""

import abc
from collections.abc import Sequence

from etils import epath

from isoflop import settings
from isoflop.tasks import text_files
from isoflop.tasks.dataset import Dataset


class FileDataset(Dataset):
    # Raise this with any change that makes the same files give other examples.
    revision = 1

    @abc.abstractmethod
    def files(self, split: str) -> Sequence[epath.Path]:
        """Raises a UserError that says how to get the data if it is not there."""

    def source_fingerprint(self, split: str) -> str:
        contents = [(file.name, text_files.digest(file)) for file in self.files(split)]
        return settings.fingerprint([type(self).__name__, self.revision, split, contents])

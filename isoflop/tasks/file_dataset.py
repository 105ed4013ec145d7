"""Data sets that are read from files, without TensorFlow."""

import abc
from collections.abc import Sequence

from etils import epath

from isoflop import settings, storage
from isoflop.errors import UserError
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


class Benchmark(FileDataset):
    """A published data set, in its publisher's layout under DATA_DIR."""

    where_to_get: str

    def __init__(self, data_dir: str | None) -> None:
        self.data_dir = data_dir

    def find(self, pattern: str) -> list[epath.Path]:
        if self.data_dir is None:
            raise UserError(
                f"{self.declaration.name} reads {pattern} under DATA_DIR, which is not set. "
                f"Pass --gin.DATA_DIR=FOLDER. {self.where_to_get}"
            )
        path = storage.path_of(self.data_dir) / pattern
        return sorted(path.parent.glob(path.name)) if path.parent.is_dir() else []

    def require(self, pattern: str) -> list[epath.Path]:
        if found := self.find(pattern):
            return found
        raise UserError(
            f"{self.declaration.name} needs {self.data_dir}/{pattern}, which is not there. "
            f"{self.where_to_get}"
        )

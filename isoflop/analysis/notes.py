"""A study's study.json: the notes and warnings that are shown with its results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from isoflop import storage

FORMAT_VERSION = 1
FILE_NAME = "study.json"
# How those warnings start.
UNFINISHED, AT_EDGE = "This study is unfinished", "The best rate of"


@dataclasses.dataclass(frozen=True)
class StudyNotes:
    """Sentences about a study. `notes` go with the caveats, and `warnings` beside the verdict.

    `methods` has a record of how each study was run, unless it is older than those.
    """

    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    methods: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def read(cls, folders: Sequence[epath.Path]) -> "StudyNotes":
        """Returns the notes of all these studies, without repeats."""
        files = [folder / FILE_NAME for folder in folders]
        records = [storage.read_versioned(file, FORMAT_VERSION) for file in files if file.exists()]

        def joined(name: str) -> list[str]:
            return list(dict.fromkeys(line for record in records for line in record.get(name, ())))

        methods = [one for record in records for one in record.get("methods", ())]
        return cls(joined("notes"), joined("warnings"), methods)

    @property
    def is_unfinished(self) -> bool:
        return any(warning.startswith(UNFINISHED) for warning in self.warnings)

    def write(self, folder: epath.Path) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        storage.write_json(folder / FILE_NAME, content)

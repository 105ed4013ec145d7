"""The piece of a split that one worker tokenises. Workers import this, so it needs no JAX."""

import dataclasses

from etils import epath

from isoflop import storage
from isoflop.data import store
from isoflop.data.dataset import Dataset
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.data.store import Block, PackedRecords
from isoflop.data.vocabulary import Vocabulary
from isoflop.tasks.records import blocks_of


@dataclasses.dataclass(frozen=True)
class Part:
    """It is finished once `folder` has its `record`."""

    dataset: Dataset
    folder: epath.Path

    @property
    def record(self) -> epath.Path:
        return self.folder / "part.json"


def tokenise(split: str, model: bytes, part: Part) -> None:
    """Writes the part's shards, by the vocabulary whose bytes are `model`, and then its record."""
    vocabulary, warnings, counts = Vocabulary(model), ReadWarnings(), {"tokens": 0, "unknown": 0}

    def counted(block: Block) -> Block:
        name = "tokens" if "tokens" in block else "inputs"
        texts = PackedRecords.of(block[name])
        counts["tokens"] += len(texts.values)
        counts["unknown"] += int((texts.values == vocabulary.ids.unk).sum())
        return {**block, name: texts}

    blocks = blocks_of(part.dataset.declaration, part.dataset.read(split, warnings), vocabulary)
    layout = store.write_shards(part.folder, map(counted, blocks))
    version = {"format_version": store.FORMAT_VERSION}
    read = {"notes": warnings.causes, "files": part.dataset.digests(split)}
    storage.write_json(part.record, {**version, **layout, **counts, **read})

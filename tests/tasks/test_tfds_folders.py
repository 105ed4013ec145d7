"""What TFDS itself writes, in both of its formats."""

import numpy as np
import pytest
from etils import epath

from isoflop.data.readers.data_folders import DataFolder
from isoflop.data.readers.tables import Table
from isoflop.data.readers.text_files import ReadWarnings
from isoflop.errors import UserError
from isoflop.tasks.seqio import tfds_folders
from isoflop.tasks.seqio.tensorflow_imports import tfds
from isoflop.tasks.text_corpus import Corpus

ROWS = [
    {"idx": n, "text": f"café {n}", "label": n % 2, "tags": [1] * n, "score": n / 4}
    for n in range(4)
]


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_a_tfds_folder_is_read_with_and_without_tensorflow(tmp_path, file_format):
    features = tfds.features.FeaturesDict({
        "idx": tfds.features.Scalar(np.int32),
        "text": tfds.features.Text(),
        "label": tfds.features.ClassLabel(names=["no", "yes"]),
        "tags": tfds.features.Sequence(tfds.features.ClassLabel(names=["O", "B"])),
        "score": tfds.features.Scalar(np.float32),
    })  # fmt: skip
    for version, rows in (("1.9.0", ROWS[:1]), ("1.10.0", ROWS)):
        tfds.dataset_builders.store_as_tfds_dataset(
            "made_up", version, features,
            {"train": list(enumerate(rows)), "validation": list(enumerate(rows[:1]))},
            data_dir=tmp_path, file_format=file_format,
        )  # fmt: skip
    root = epath.Path(tmp_path / "made_up")
    assert list(tfds_folders.rows(root / "1.10.0", "train")) == ROWS

    folder = DataFolder.at(root)
    (file,) = folder.files("train")
    found = sorted(cells for _, cells in Table(file).rows(list(ROWS[0]), ReadWarnings()))
    assert found == [list(row.values()) for row in ROWS]
    assert folder.label_names == {"label": ("no", "yes"), "tags": ("O", "B")}
    held_out = Corpus([str(root)]).read("validation", ReadWarnings())
    assert [example.texts for example in held_out] == [("café 0",)]

    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(UserError, match=r"cut short|damaged"):
        list(Table(file).rows(["text"], ReadWarnings()))
    with pytest.raises(UserError, match="damaged"):
        list(tfds_folders.rows(root / "1.10.0", "train"))

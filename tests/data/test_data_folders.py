"""Folders as Hugging Face, TFDS and people lay them out."""

import json

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath

from isoflop.data.readers import hub
from isoflop.data.readers.data_folders import DataFolder, is_folder
from isoflop.errors import UserError

CARD = """---
dataset_info:
- config_name: nli
  features:
  - name: label
    dtype:
      class_label:
        names:
          '0': yes
          '1': no
  - name: tags
    sequence:
      class_label:
        names: [O, B-PER]
- config_name: web
configs:
- config_name: nli
  data_files:
  - split: train
    path: pairs/a-*
  - split: validation_matched
    path: [pairs/b.jsonl]
  - split: validation_mismatched
    path: pairs/c.jsonl
- config_name: web
  data_dir: web
---
A card.
"""
LISTED = ("pairs/a-1.jsonl", "pairs/a-2.jsonl", "pairs/b.jsonl", "pairs/c.jsonl", "web/dev.txt")


def made(folder, *names, **contents):
    for name in (*names, *contents):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(contents.get(name, '{"text": "a"}'))
    return epath.Path(folder)


def names(files):
    return [file.name for file in files]


@pytest.mark.parametrize(
    "splits",
    [
        {"data/train-00000-of-00002.parquet": "train", "data/test-0-of-1-9f.parquet": "test"},
        {"train/data-00000-of-00001.arrow": "train", "dev/chunk1/a.jsonl.zst": "validation"},
        {"1.0.0/a_b-train.array_record-00000-of-00001": "train", "1.0.0/x-test.tfrecord": "test"},
        {"train-0-of-1.parquet": "train", "held_out-0-of-1.parquet": "held_out", "a.txt": None},
        {"wiki.train.raw": "train", "wiki.valid.raw": "validation", "notes.txt": None},
        {"eng.train": "train", "eng.testa": "validation", "eng.testb": "test"},
        {"wnut17train.conll": "train", "emerging.dev.conll": "validation"},
        {"Train.TSV.gz": "train", "dev_matched.tsv": "validation_matched"},
        {"the_test.txt": None, "train_robbery.txt": None, "contest.txt": None, "test.txt": "test"},
    ],
    ids=lambda splits: next(iter(splits)),
)  # fmt: skip
def test_names_tell_the_split(tmp_path, splits):
    papers = "README.md LICENSE LICENSE-DATA.txt licence.txt load.py state.json".split()
    folder = DataFolder.at(made(tmp_path, *splits, *papers, "out/run.json", "out/train.jsonl"))
    every = {None: folder.unsplit, **folder.splits}
    assert {str(f.relative_to(tmp_path)): s for s in every for f in every[s]} == splits


def test_a_readme_lists_configs_splits_and_classes(tmp_path):
    root = made(tmp_path, *LISTED, **{"README.md": CARD})
    with pytest.raises(UserError, match=f"2 configs: nli, web. Name one, as in {root}/nli"):
        DataFolder.at(root)
    assert (is_folder(root / "nli"), is_folder(root / "nil")) == (True, False)
    nli = DataFolder.at(root / "nli")
    assert names(nli.files("train")) == ["a-1.jsonl", "a-2.jsonl"]
    assert (names(nli.files("validation")), nli.files("test")) == (["b.jsonl"], [])
    assert nli.label_names == {"label": ("yes", "no"), "tags": ("O", "B-PER")}
    web = DataFolder.at(root / "web")
    assert (names(web.files("validation")), web.label_names, web.name) == (["dev.txt"], {}, "web")


def test_save_to_disk_lists_its_splits(tmp_path):
    shards = ("train/data-00000-of-00001.arrow", "hard/data-00000-of-00001.arrow")
    listing = {"dataset_dict.json": '{"splits": ["train", "hard"]}'}
    root = made(tmp_path, *shards, "train/cache-0a1b.arrow", "train/state.json", **listing)
    assert DataFolder.at(root).splits == {"train": (root / shards[0],), "hard": (root / shards[1],)}


def test_subfolders_of_shards_are_configs(tmp_path):
    root = made(tmp_path, *(f"{one}/train-00000-of-00001.jsonl" for one in ("de", "en")))
    with pytest.raises(UserError, match="2 configs: de, en"):
        DataFolder.at(root)
    assert len(DataFolder.at(root / "en").files("train")) == 1


def test_a_tasks_split_is_one_file_or_its_parts(tmp_path):
    root = made(tmp_path, "train-1.csv", "train-2.csv", "old/train.csv", "dev.csv", "dev_out.csv")
    assert names(DataFolder.at(root).files("train")) == ["train-1.csv", "train-2.csv"]
    assert names(DataFolder.at(root).files("validation")) == ["dev.csv"]
    with pytest.raises(UserError, match=r"dev\.csv, valid\.csv\. Keep one"):
        DataFolder.at(made(tmp_path, "valid.csv")).files("validation")


def test_a_snapshot_in_the_hubs_cache_is_links_to_blobs(tmp_path):
    features = {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    repository = tmp_path / "datasets--someone--reviews"
    (repository / "blobs").mkdir(parents=True)
    pq.write_table(pa.table({"label": [0]}, metadata=metadata), repository / "blobs/9f")
    (data := repository / "snapshots/0a1b/data").mkdir(parents=True)
    (data / "train-00000-of-00001.parquet").symlink_to("../../../blobs/9f")
    folder = DataFolder.at(epath.Path(data.parent))
    assert (folder.name, folder.label_names) == ("reviews", {"label": ("neg", "pos")})


def test_older_snapshots_name_their_classes_in_dataset_infos(tmp_path):
    infos = {"plain": {"features": {"tags": {"feature": {"names": ["O", "B"]}}}}}
    root = made(tmp_path, "train.jsonl", **{"dataset_infos.json": json.dumps(infos)})
    assert DataFolder.at(root).label_names == {"tags": ("O", "B")}


def test_only_a_hub_name_is_fetched_and_only_its_config(tmp_path, monkeypatch):
    asked = []

    def download(repository, repo_type, revision, allow_patterns):
        asked.append((repository, repo_type, revision))
        wanted = huggingface_hub.utils.filter_repo_objects(LISTED, allow_patterns=allow_patterns)
        return made(tmp_path, *wanted, **{"README.md": CARD})

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert (hub.path_of("someone/set"), asked) == (epath.Path("someone/set"), [])
    with pytest.raises(UserError, match="Name one, as in hf://datasets/someone/set/nli"):
        hub.path_of("hf://datasets/someone/set")
    with pytest.raises(UserError, match=r"no config or file 'nil'\. Its configs are nli, web"):
        hub.path_of("hf://datasets/someone/set/nil")
    with pytest.raises(UserError, match="which is hf://datasets/OWNER/NAME"):
        hub.path_of("hf://someone/set")
    assert not (tmp_path / "pairs").exists()
    assert len(DataFolder.at(hub.path_of("hf://datasets/someone/set@v2/nli")).splits) == 3
    assert asked[-1] == ("someone/set", "dataset", "v2")
    assert not (tmp_path / "web").exists()

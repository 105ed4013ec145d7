"""Paths in a bucket, against servers on loopback, and beside the same on a disk."""

import pickle

import pytest
from etils import epath

from isoflop import storage
from isoflop.data.readers import text_files
from isoflop.errors import AccessError, FailedError, UserError
from tests import tiny
from tests.stand_ins import buckets

FILES = {
    "run/a.txt": "é".encode(),
    "run/deep/b.txt": b"b",
    "run/deep/.hidden.txt": b"",
    "run/.lock": b"1",
    "run2/a.txt": b"a folder that only starts like the other",
    "r[u]n/a b#1?.txt": b"a name that looks like a glob",
}


def filled(folder, files=FILES):
    for name, content in files.items():
        storage.write_atomically(folder / name, content)
    return folder


def seen_in(folder):
    def names(paths):
        return [str(path).removeprefix(str(folder)) for path in paths]

    return {
        "kinds": [(p.exists(), p.is_dir()) for p in map(folder.joinpath, ["run", "ru", *FILES])],
        "listing": names(sorted((folder / "run2").iterdir())),
        "files": {names([f])[0]: f.read_text() for f in storage.files_under(folder)},
        "sizes": [file.stat().length for file in storage.files_under(folder)],
        "globs": [names(storage.matching(f"{folder}/{g}")) for g in ("*/a.txt", "**/*.txt", "x*")],
    }


def test_a_bucket_behaves_as_a_disk_does(server, tmp_path):
    disk, bucket = filled(epath.Path(tmp_path)), filled(server.folder())
    assert seen_in(bucket) == seen_in(disk)
    for name in ("r[u]n", "run"):
        for folder in (disk, bucket):
            (folder / name).rmtree()
            storage.append(folder / "run2/log", name.encode())
        assert seen_in(bucket) == seen_in(disk)
    assert (bucket / "run2/log").read_bytes() == b"r[u]nrun"
    assert bucket.resolve() == pickle.loads(pickle.dumps(bucket)) == storage.path_of(str(bucket))


def test_an_object_that_stands_for_a_folder_is_no_file(bucket_servers):
    folder = filled(bucket_servers["s3"].folder(), {"text/a.txt": b"a"})
    with folder.request() as client:
        client.call_s3("put_object", Bucket=folder.bucket, Key=f"{folder.key}/text/", Body=b"")
    assert list(storage.files_under(folder)) == [folder / "text/a.txt"]
    assert list((folder / "text").iterdir()) == [folder / "text/a.txt"]
    folder.rmtree()
    assert not folder.exists()


def test_what_another_process_writes_is_seen_at_once(server):
    folder = filled(server.folder(), {"a": b"first"})
    assert (list(folder.iterdir()), (folder / "b").exists()) == ([folder / "a"], False)
    before = storage.digest(folder / "a"), storage.local_copy(folder)
    other = storage.buckets.file_system.__wrapped__(server.scheme)
    other.pipe({f"{folder}/a": b"other", f"{folder}/b": b"new"})
    assert (len(list(folder.iterdir())), (folder / "b").exists()) == (2, True)
    assert storage.digest(folder / "a") != before[0]
    assert (storage.local_copy(folder) / "a").read_bytes() == b"other"


@pytest.mark.parametrize(("status", "error"), [(400, FailedError), (403, AccessError)])
def test_a_failed_request_is_never_taken_for_a_missing_or_damaged_file(server, status, error):
    folder = filled(server.folder(), {"a.json": b'{"format_version": 1}'})
    server.fault = lambda method, path: status
    for ask in (
        (folder / "a.json").exists,
        folder.is_dir,
        folder.iterdir,
        folder.objects,
        lambda: storage.read_versioned(folder / "a.json", 1),
    ):
        with pytest.raises(error, match=str(folder)) as raised:
            ask()
        assert type(raised.value) is error
        assert "\n" not in str(raised.value)


def test_a_read_that_fails_halfway_is_not_taken_for_a_short_file(server):
    file = filled(server.folder(), {"a.txt": b"one\ntwo\n"}) / "a.txt"
    stream = file.open("rb")
    server.fault = lambda method, path: 400
    with pytest.raises(FailedError, match="could not be reached"):
        list(text_files.read_lines(file, stream))


def test_a_repeated_upload_deletes_only_its_own_files(server, tmp_path):
    folder = server.folder()
    first, second = (filled(epath.Path(tmp_path / n), {n: b"1", "config.json": b""}) for n in "ab")
    server.fault = lambda method, path: 400 if server.written(f"{folder.key}/a$") else None
    with pytest.raises(FailedError):
        storage.copy_once(first, folder)
    server.reset()
    filled(folder, {"notes.txt": b"mine"})
    storage.copy_once(second, folder)
    assert {file.name for file in folder.objects()} == {"b", "config.json", "notes.txt"}


def test_a_file_whose_writer_fails_is_left_as_it_was(server):
    file = filled(server.folder(), {"a": b"old"}) / "a"

    def write_half():
        with storage.replacing(file) as partial:
            partial.write_bytes(b"ne")
            raise KeyError

    with pytest.raises(KeyError):
        write_half()
    assert file.read_bytes() == b"old"


def test_an_upload_cut_off_at_any_request_never_looks_whole_and_can_be_repeated(server, tmp_path):
    step = {"data": b"1", "item/data": b"2", f"item/{storage.COMMIT_NAME}": b""}
    step[storage.COMMIT_NAME] = b""

    def upload(folder):
        with storage.new_folder(folder) as staged:
            filled(staged, step)

    for allowed in range(len(step) + 2):
        folder, writes = server.folder(), iter(range(100))
        server.fault = lambda method, _, n=allowed, w=writes: (
            400 if method not in ("GET", "HEAD") and next(w) >= n else None
        )
        with pytest.raises(FailedError):
            upload(folder)
        server.fault = lambda method, path: None
        if (folder / storage.COMMIT_NAME).exists():
            assert all((folder / name).exists() for name in step)
        upload(folder)
        assert tiny.contents(buckets.download(folder, tmp_path / str(allowed))) == step
    with pytest.raises(UserError, match="was left as it is"):
        upload(folder)


def test_a_folder_is_copied_between_any_two_places(bucket_servers, tmp_path):
    gs, s3 = bucket_servers.values()
    places = [gs.folder(), gs.folder(), s3.folder(), s3.folder(), epath.Path(tmp_path / "back")]
    source = filled(epath.Path(tmp_path / "source"))
    for place in places:
        source = storage.copy_once(source, place)
    assert tiny.contents(tmp_path / "back") == tiny.contents(tmp_path / "source")
    assert len(tiny.contents(tmp_path / "back")) == len(FILES) - 1  # It leaves locks out.


def test_the_newest_writer_takes_over_and_a_refused_one_gives_back(server, monkeypatch):
    folder = server.folder()

    def another_process(work):
        with monkeypatch.context() as patch:
            patch.setattr(storage.locks, "_held", {})
            with storage.sole_writer(folder):
                work()

    with storage.sole_writer(folder):
        with pytest.raises(UserError):
            another_process(lambda: storage.path_of("ftp://a/mistake"))
        storage.require_sole_writer()
        another_process(storage.require_sole_writer)
        with pytest.raises(FailedError, match="has taken over"):
            storage.require_sole_writer()
    assert not folder.exists()

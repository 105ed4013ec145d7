"""The tf.train.Examples in ArrayRecord and TFRecord files, read without TensorFlow."""

import contextlib
import functools
import itertools
import json
import shutil
import tempfile
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import google_crc32c
from etils import epath

from isoflop import storage
from isoflop.data.readers import text_files
from isoflop.errors import UserError

SUFFIXES = (".array_record", ".arrayrecord", ".tfrecord", ".tfrecords")
FEATURES_NAME = "features.json"

# TensorFlow's example.proto. A map is stored as a list of its entries.
_PROTO = """
name: "isoflop_example.proto"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "ints" number: 3 type_name: "Ints" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def records(file: epath.Path) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Yields each example's number, from 1, and its features. Strings are left as bytes.

    A feature with one value is not a list, unless TFDS's features.json calls it a sequence.
    """
    from google.protobuf.message import DecodeError

    lists = {name for name, (_, is_list) in tfds_features(file.parent).items() if is_list}
    stored = _tfrecords(file) if ".tfrecord" in file.name.lower() else _array_records(file)
    for number, record in enumerate(stored, start=1):
        try:
            entries = _example_class().FromString(record).features.entries
        except DecodeError:
            entries = ()
        if not entries:
            raise UserError(f"{file}: record {number} is not a tf.train.Example.")
        features = {}
        for entry in entries:
            values = [*entry.value.bytes.value, *entry.value.floats.value, *entry.value.ints.value]
            features[entry.key] = values if len(values) != 1 or entry.key in lists else values[0]
        yield number, dict(sorted(features.items()))


def tfds_features(folder: epath.Path) -> dict[str, tuple[Mapping[str, Any], bool]]:
    """By its name in the records, each feature's description and whether it is a sequence."""

    def leaves(feature: Mapping[str, Any], name: str, is_list: bool) -> Iterator[tuple[str, Any]]:
        if "sequence" in feature:
            yield from leaves(feature["sequence"]["feature"], name, True)
        elif "featuresDict" in feature:
            for key, inner in feature["featuresDict"]["features"].items():
                yield from leaves(inner, f"{name}/{key}".lstrip("/"), is_list)
        else:
            yield name, (feature, is_list)

    if not (file := folder / FEATURES_NAME).exists():
        return {}
    try:
        return dict(leaves(json.loads(file.read_bytes()), "", False))
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is not as TFDS writes it ({error!r}).") from error


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_PROTO, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _array_records(file: epath.Path) -> Iterator[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise UserError(f"{file} needs the package array-record, which runs on Linux.") from error

    with text_files.open_bytes(file) as opened, contextlib.ExitStack() as stack:
        name = str(file)
        if text_files.is_compressed(opened) or storage.is_remote(file):  # It takes only a path.
            shutil.copyfileobj(opened, copy := stack.enter_context(tempfile.NamedTemporaryFile()))
            copy.flush()
            name = copy.name
        try:
            reader = ArrayRecordReader(name)
            if not reader.ok():
                reader.close()  # Raises what is wrong.
            for _ in range(reader.num_records()):
                yield reader.read()
            reader.close()
        except (RuntimeError, IndexError) as error:
            raise UserError(f"{file} is not ArrayRecord, or is cut short: {error}") from error


def _tfrecords(file: epath.Path) -> Iterator[bytes]:
    """Each record is its length and its bytes, each with a checksum after it."""
    with text_files.open_bytes(file) as opened:

        def checked(size: int, number: int) -> bytes:
            content = opened.read(size)
            crc = google_crc32c.value(content)
            masked = (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32
            if opened.read(4) != masked.to_bytes(4, "little"):
                raise UserError(f"{file} is not TFRecord, or is damaged at record {number}.")
            return content

        for number in itertools.count(1):
            if not opened.peek(1):
                return
            yield checked(int.from_bytes(checked(8, number), "little"), number)

"""The rows of Parquet and Arrow files, a few at a time."""

import contextlib
import shutil
import tempfile
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from etils import epath

from isoflop.data.readers import text_files
from isoflop.errors import UserError

SUFFIXES = (".parquet", ".arrow", ".feather")
MAX_ROW_BYTES = 2**27  # On average, in one of Parquet's groups of rows.

_BYTES_AT_ONCE = 2**22
# Few, because a small Parquet file can hold one long text many times over.
_MOST_ROWS_AT_ONCE = 64


def schema_of(file: epath.Path) -> Any:
    """The file's `pyarrow.Schema`."""
    with _opened(file) as reader:
        return getattr(reader, "schema_arrow", None) or reader.schema


def records(
    file: epath.Path, columns: Sequence[str]
) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Yields each row's number, from 1, and those of `columns` that the file has."""
    number = 0
    with _opened(file) as reader:
        for batch in _batches(file, reader, list(dict.fromkeys(columns))):
            for start in range(0, batch.num_rows, _MOST_ROWS_AT_ONCE):
                for record in batch.slice(start, _MOST_ROWS_AT_ONCE).to_pylist():
                    yield (number := number + 1), record


def _batches(file: epath.Path, reader: Any, columns: Sequence[str]) -> Iterator[Any]:
    if hasattr(reader, "iter_batches"):
        present = [name for name in columns if name in reader.schema_arrow.names]
        for number in range(reader.num_row_groups):
            group = reader.metadata.row_group(number)
            if group.total_byte_size > MAX_ROW_BYTES * max(group.num_rows, 1):
                raise UserError(f"{file} has rows of over {MAX_ROW_BYTES:,} bytes, the limit.")
            rows = _BYTES_AT_ONCE * group.num_rows // max(group.total_byte_size, 1)
            size = max(1, min(rows, _MOST_ROWS_AT_ONCE))
            yield from reader.iter_batches(size, [number], present, use_threads=False)
        return
    present = [name for name in columns if name in reader.schema.names]
    is_file = hasattr(reader, "get_batch")
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        yield batch.select(present)


@contextlib.contextmanager
def _opened(file: epath.Path) -> Iterator[Any]:
    import pyarrow  # Slow to import, and text needs none of it.
    import pyarrow.parquet

    is_parquet = ".parquet" in file.name.lower()
    with text_files.open_bytes(file) as opened, contextlib.ExitStack() as stack:
        stored: Any = opened
        is_stream = not is_parquet and not opened.peek(6).startswith(b"ARROW1")
        if text_files.is_compressed(opened) and not is_stream:  # Their index is at the end.
            shutil.copyfileobj(opened, stored := stack.enter_context(tempfile.TemporaryFile()))
        try:
            if is_parquet:
                yield pyarrow.parquet.ParquetFile(stored, buffer_size=2**20, pre_buffer=False)
            else:
                yield (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(stored)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, MemoryError):
                raise UserError(f"{file} has more in one batch than fits in memory.") from error
            raise UserError(
                f"{file} is not {'Parquet' if is_parquet else 'Arrow'}, or is cut short: {error}"
            ) from error

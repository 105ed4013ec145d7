"""isoflop vocab"""

import dataclasses

from isoflop import storage
from isoflop.data.vocabulary import FILE_NAME
from isoflop.errors import UserError
from isoflop.launch import terminal
from isoflop.launch.data_flags import resolve_source
from isoflop.launch.gin_flags import GinFlags


def run(flags: GinFlags, corpus: list[str], size: int | None, output: str) -> None:
    catalog, source = resolve_source(flags.binding(CORPUS=corpus or None, VOCABULARY_SIZE=size))
    vocabulary = dataclasses.replace(catalog, vocabulary=None).vocabulary_for(source)
    file = storage.path_of(output)
    if file.is_dir():
        file /= FILE_NAME
    if file.exists() and file.read_bytes() != vocabulary.model:
        raise UserError(f"{file} exists, and was left as it is. Choose another --output.")
    storage.write_atomically(file, vocabulary.model)
    terminal.say(f"Wrote {file}: {vocabulary.ids.size:,} ids. Name it with --gin.VOCABULARY.")

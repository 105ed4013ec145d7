"""isoflop examples"""

from isoflop import storage
from isoflop.cli import terminal
from isoflop.config.gin_sources import EXAMPLES


def run(output: str) -> None:
    with storage.new_folder(storage.path_of(output)) as folder:
        for file in (*EXAMPLES.glob("*/*.gin"), *EXAMPLES.glob("*/*.py")):
            storage.write_atomically(folder / file.parent.name / file.name, file.read_bytes())
    terminal.say(f"Wrote {output}. In each of its folders, study.gin is for `isoflop compare`.")

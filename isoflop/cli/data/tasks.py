"""isoflop tasks"""

import contextlib

from isoflop.cli import terminal
from isoflop.config.data import resolve_data
from isoflop.config.gin_flags import GinFlags
from isoflop.data.file_dataset import FileDataset
from isoflop.errors import UserError
from isoflop.tasks.built_in import BUILT_IN, GROUPS


def run(flags: GinFlags) -> None:
    catalog, _, _ = resolve_data(flags)
    rows: list[tuple[str, ...]] = [
        (name, kind.declaration.kind, _availability(kind(catalog.data_dir)), kind.about)
        for name, kind in BUILT_IN.items()
    ]
    rows += [(name, "seqio Task", "", "") for name in catalog.user_tasks() if name not in BUILT_IN]
    terminal.print_table("Tasks", ("name", "kind", "files", "about"), rows)
    terminal.say(f"\n{' and '.join(GROUPS)} name all of a benchmark's tasks.")
    terminal.say(
        "Your own data needs no Task: a folder of tables is a task, and any text a CORPUS."
    )


def _availability(dataset: FileDataset) -> str:
    found = []
    for split in dataset.splits:
        with contextlib.suppress(UserError):
            found += [split] * bool(dataset.files(split))
    return ", ".join(found) or "not found"

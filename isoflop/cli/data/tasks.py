"""isoflop tasks"""

import contextlib

from isoflop.cli import terminal
from isoflop.config.data import resolve_data
from isoflop.config.gin_flags import GinFlags
from isoflop.data.dataset import Dataset
from isoflop.data.file_dataset import FileDataset
from isoflop.errors import UserError
from isoflop.tasks.built_in import BUILT_IN, GROUPS


def run(flags: GinFlags) -> None:
    catalog, _, _ = resolve_data(flags)
    seqio_tasks = catalog.user_tasks()  # The user's modules may register tasks too.
    datasets = {name: dataset.from_catalog(catalog) for name, dataset in BUILT_IN.items()}
    rows = [
        (name, dataset.declaration.kind, _availability(dataset), dataset.about)
        for name, dataset in datasets.items()
    ]
    rows += [
        (name, "seqio Task", "", "") for name in seqio_tasks if name not in {*datasets, *GROUPS}
    ]
    terminal.print_table("Tasks", ("name", "kind", "files", "about"), rows)
    terminal.say(f"\n{' and '.join(GROUPS)} name all of a benchmark's tasks.")
    terminal.say(
        "Your own data needs no Task: a folder of tables is a task, and any text a CORPUS."
    )


def _availability(dataset: Dataset) -> str:
    if not isinstance(dataset, FileDataset):
        return ""
    found = []
    for split in dataset.splits:
        with contextlib.suppress(UserError):
            found += [split] * bool(dataset.files(split))
    return ", ".join(found) or "not found"

"""isoflop tasks"""

from isoflop.errors import UserError
from isoflop.launch import terminal
from isoflop.launch.data_flags import resolve_data
from isoflop.launch.gin_flags import GinFlags
from isoflop.tasks.catalog import BUILT_IN
from isoflop.tasks.file_dataset import FileDataset


def run(flags: GinFlags) -> None:
    catalog, _, _ = resolve_data(flags)
    rows: list[tuple[str, ...]] = [
        (name, kind.declaration.kind, _availability(kind(catalog.data_dir)), kind.__doc__ or "")
        for name, kind in BUILT_IN.items()
    ]
    rows += [(name, "seqio Task", "", "") for name in catalog.user_tasks() if name not in BUILT_IN]
    terminal.print_table("Tasks", ("name", "kind", "files", "about"), rows)
    terminal.say("\nYour own text needs no Task: --gin.CORPUS takes files, folders and globs.")


def _availability(dataset: FileDataset) -> str:
    try:
        dataset.files("train")
    except UserError:
        return "not found"
    return "found"

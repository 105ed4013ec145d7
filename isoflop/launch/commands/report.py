"""isoflop report"""

from isoflop import storage
from isoflop.evaluation import report
from isoflop.evaluation.results import load_results
from isoflop.launch import study_folder, terminal


def run(folder: str) -> None:
    results = load_results(folder)
    path = storage.path_of(folder)
    path = path if path.is_dir() else path.parent
    written = report.write_report(path, results, study_folder.read_notes(path))
    for title, rows in written.tables.items():
        terminal.print_table(title, report.COLUMNS, rows)
    for paragraph in filter(None, (written.findings, written.caveats)):
        terminal.say("\n" + "\n".join(paragraph))
    terminal.say(f"\nWrote {path / report.FIGURE_NAME}.png and {path / report.PAGE_NAME}.")

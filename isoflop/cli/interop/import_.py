"""isoflop import"""

from typing import Any

from isoflop.cli import terminal
from isoflop.workflows.convert import import_model


def run(source: str, output: str, **options: Any) -> None:
    model = import_model(source, output=output, **options)
    terminal.say(
        f"Imported the {model.config.summary()} ({model.parameters:,} weights, "
        f"{model.vocabulary.ids.size:,} ids) to {output}."
    )

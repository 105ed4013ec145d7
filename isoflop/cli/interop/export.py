"""isoflop export"""

from typing import Any

from isoflop.cli import terminal
from isoflop.workflows.convert import export_model


def run(checkpoint: str, output: str, **options: Any) -> None:
    reader = export_model(checkpoint, output=output, **options)
    hint = " AutoModelForTextEncoding opens it." if reader == "T5EncoderModel" else ""
    terminal.say(f"Wrote {output}, for {reader}.{hint}")

"""isoflop export"""

from isoflop import storage
from isoflop.cli import terminal
from isoflop.interop import t5x, transformers_export
from isoflop.interop.portable import Portable
from isoflop.training.checkpointing.checkpoints import Checkpoint


def run(checkpoint: str, library: str, output: str, backbone_only: bool) -> None:
    with storage.new_folder(storage.path_of(output)) as folder:
        model = Portable.of(Checkpoint.find(checkpoint), backbone_only)
        if library == "t5x":
            t5x.write_model(folder, model)
            reader = "T5X"
        else:
            reader = transformers_export.write_model(folder, model)
    hint = " AutoModelForTextEncoding opens it." if reader == "T5EncoderModel" else ""
    terminal.say(f"Wrote {output}, for {reader}.{hint}")

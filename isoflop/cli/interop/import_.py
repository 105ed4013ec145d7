"""isoflop import"""

from isoflop import storage
from isoflop.cli import terminal
from isoflop.data.vocabulary import Vocabulary
from isoflop.errors import UserError
from isoflop.interop import t5x, t5x_files, transformers_files, transformers_import


def run(
    source: str, output: str, generator: str | None, vocabulary: str | None, revision: str | None
) -> None:
    with storage.new_folder(storage.path_of(output)) as written:
        given = Vocabulary.load(vocabulary) if vocabulary else None
        folder = transformers_files.locate(source, revision)
        named = storage.path_of(source)  # Unlike `folder`, it may be one file.
        if (folder / transformers_files.CONFIG_NAME).exists():
            model = transformers_import.read_model(folder, given)
        elif step := t5x_files.find_step(named if named.exists() else folder):
            model, source = t5x.read_model(step, given), str(step)
        else:
            raise UserError(
                f"{folder} holds neither Transformers' {transformers_files.CONFIG_NAME} nor a T5X "
                "checkpoint."
            )
        exported = folder / transformers_import.GENERATOR_FOLDER
        if generator or exported.is_dir():
            its_folder = transformers_files.locate(generator) if generator else exported
            model = transformers_import.with_generator(model, its_folder)
        model.save(written, source)
    terminal.say(
        f"Imported the {model.model.summary()} ({model.size:,} weights, "
        f"{model.vocabulary.ids.size:,} ids) to {output}."
    )

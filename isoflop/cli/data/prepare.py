"""isoflop prepare"""

from collections.abc import Mapping

from etils import epath

from isoflop import storage
from isoflop.cli import terminal
from isoflop.config.data import resolve_data
from isoflop.config.gin_flags import GinFlags
from isoflop.data.dataset import Dataset
from isoflop.data.store import MANIFEST_NAME, TokenStore
from isoflop.data.vocabulary import Vocabulary
from isoflop.data.workers import Workers
from isoflop.errors import EmptySplitError, UserError
from isoflop.tasks.catalog import Prepared, open_store


def run(flags: GinFlags, data: list[str], output: str | None, workers: Workers) -> None:
    catalog, task, corpus = resolve_data(flags.binding(CORPUS=data or None))
    mixture = catalog.mixture(task, corpus)
    if output and len(mixture) > 1:
        raise UserError(
            "--output takes one corpus. Prepare each with the same VOCABULARY, and mix the folders."
        )
    datasets = []
    for source, _ in mixture:
        if isinstance(source, Prepared):
            raise UserError(f"{source.folder} is prepared already.")
        if source.declaration.kind != "corpus" and not catalog.vocabulary:
            raise UserError(
                f"{source.declaration.name} must be tokenised as its model reads. Pass "
                "--gin.VOCABULARY= with that model's MODEL_DIR or vocabulary file."
            )
        datasets.append(source)
    vocabulary = catalog.vocabulary_for(mixture)
    for dataset in datasets:
        _prepare(dataset, vocabulary, output, workers)


def _prepare(
    dataset: Dataset, vocabulary: Vocabulary, output: str | None, workers: Workers
) -> None:
    stores = {}
    for split in dataset.splits:
        try:
            stores[split] = open_store(dataset, split, vocabulary, workers=workers)
        except EmptySplitError as error:
            if split == "train":
                raise
            terminal.say(str(error))
    folders = _copy(stores, storage.path_of(output)) if output else {}
    for split, store in stores.items():
        tokens = store["tokens" if "tokens" in store else "inputs"].total
        folder = folders.get(split, store.folder)
        terminal.say(f"{split}: {len(store):,} examples, {tokens:,} tokens, in {folder}")


def _copy(stores: Mapping[str, TokenStore], output: epath.Path) -> dict[str, epath.Path]:
    copies = {}
    for split, store in stores.items():
        folder = storage.copy_once(store.folder, output / split)
        if (
            not (folder / MANIFEST_NAME).exists()
            or TokenStore(folder).fingerprint != store.fingerprint
        ):
            raise UserError(
                f"{folder} holds other data, and was left as it is. Choose another --output."
            )
        copies[split] = folder
    return copies

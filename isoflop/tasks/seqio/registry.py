"""seqio's registry of Tasks and Mixtures: their names, their caches and their examples."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from isoflop.errors import UserError
from isoflop.tasks.seqio.tensorflow_imports import seqio, tf

# Where the isoflop call that imported the user's module has its data, for seqio/built_in.py.
FOLDERS_IN_USE: dict[str, str | None] = {}


class BridgedSource(seqio.FunctionDataSource):
    """Marks the Tasks that seqio_bridge makes of isoflop's own data sets."""

    def __init__(
        self, examples: Callable[..., Any], splits: Sequence[str], count: Callable[[str], int]
    ) -> None:
        super().__init__(examples, splits)
        self._count = count

    def num_input_examples(self, split: str) -> int:
        return self._count(split)


def names() -> list[str]:
    return [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]


def is_bridged(name: str) -> bool:
    return all(isinstance(task.source, BridgedSource) for task in _tasks(name))


def members(name: str) -> dict[str, float] | None:
    """A Mixture's Tasks with their rates, or None for a Task."""
    if name not in seqio.MixtureRegistry.names():
        return None
    mixture = seqio.MixtureRegistry.get(name)
    try:
        return {task.name: float(mixture.get_rate(task)) for task in mixture.tasks}
    except (ValueError, AssertionError, AttributeError, TypeError) as error:
        raise UserError(f"seqio cannot work out the rates of {name}: {error}") from error


def set_folders(
    tfds_data_dir: str | None, cache_dirs: Sequence[str], data_dir: str | None = None
) -> None:
    """What T5X does with --tfds_data_dir and --seqio_additional_cache_dirs."""
    FOLDERS_IN_USE.update(data_dir=data_dir, tfds_data_dir=tfds_data_dir)
    if tfds_data_dir:
        seqio.set_tfds_data_dir_override(tfds_data_dir)
    seqio.add_global_cache_dirs(cache_dirs)


def reads_cache(name: str, use_cached: bool | None, cache_dirs: Sequence[str]) -> bool:
    """Whether a Task is read from seqio's cache. Raises if it must be and cannot.

    Where `use_cached` is None, it is if the Task requires it, or if `cache_dirs` were named and
    seqio finds it.
    """
    task = seqio.TaskRegistry.get(name)
    if not task.supports_caching:
        return False
    if task.requires_caching and use_cached is False:
        raise UserError(f"The Task {name} requires seqio's cache. Set USE_CACHED_TASKS = True.")
    if task.requires_caching or use_cached:
        if not task.cache_dir:
            other = "" if task.requires_caching else ", or set USE_CACHED_TASKS = False"
            raise UserError(
                f"The Task {name} is to be read from seqio's cache, and no cache folder has it. "
                f"Run seqio_cache_tasks and pass --seqio_additional_cache_dirs=FOLDER{other}."
            )
        return True
    return bool(use_cached is None and cache_dirs and task.cache_dir)


def examples(
    name: str, lengths: dict[str, int], split: str, seed: int, cached: bool, **options: Any
) -> Any:
    """A Task's or a Mixture's tf.data.Dataset. `options` are those of seqio's `get_dataset`."""
    for task in _tasks(name):
        reads = getattr(task.source, "_dataset_fn", None)
        if reads and "seed" not in inspect.signature(reads).parameters:
            task.source._dataset_fn = _taking_a_seed(reads)
        if cached:
            reads_cache(task.name, True, ())  # A Mixture reads all its Tasks in one way.
        can_shuffle = task.shuffle_buffer_size or task.source.performs_internal_shuffling
        if options["shuffle"] and not can_shuffle:
            raise UserError(f"Training shuffles, so give {task.name} a shuffle_buffer_size.")
    source = seqio.get_mixture_or_task(name)
    return source.get_dataset(lengths, split, use_cached=cached, seed=seed, **options)


def _tasks(name: str) -> list[Any]:
    source = seqio.get_mixture_or_task(name)
    return getattr(source, "tasks", [source])


def _taking_a_seed(dataset_fn: Callable[..., Any]) -> Callable[..., Any]:
    """seqio would refuse to seed the Task's preprocessors, if its `dataset_fn` took no seed."""

    def seeded(split: str, shuffle_files: bool, seed: int | None = None) -> Any:
        tf.random.set_seed(seed)  # For any shuffle of its own.
        try:
            return dataset_fn(split=split, shuffle_files=shuffle_files)
        finally:
            tf.random.set_seed(None)

    return seeded

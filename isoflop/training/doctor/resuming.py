"""Trains a tiny model in the user's MODEL_DIR, and resumes it from the middle."""

import contextlib
import uuid
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath

from isoflop import storage
from isoflop.data.batching import ArrayRows
from isoflop.data.tokenizers.vocabulary_training import VocabularyRecipe, train_vocabulary
from isoflop.errors import FailedError, UserError
from isoflop.models import TransformerConfig
from isoflop.objectives import SpanCorruption
from isoflop.objectives.learner import Learner
from isoflop.training import trainer
from isoflop.training.checkpointing import bucket_checkpoints
from isoflop.training.checkpointing.checkpoints import Checkpoint
from isoflop.training.distributed import hosts
from isoflop.training.distributed.layout import Layout
from isoflop.training.duration import Duration
from isoflop.training.optimizers import AdamW
from isoflop.training.run import Run, Training
from isoflop.training.schedules import Constant

_STEPS, _INPUTS = 20, 32
_TOLERANCE = 0.02  # An accelerator may add in another order each time.


@contextlib.contextmanager
def scratch_folder(model_dir: epath.Path) -> Iterator[epath.Path]:
    """A new folder in `model_dir`. It is deleted afterwards, with any parents made for it."""
    bucket_checkpoints.require_writable(model_dir)
    folder = model_dir / hosts.on_first(lambda: f"doctor-{uuid.uuid4().hex[:8]}")
    made: list[epath.Path] = []

    def make() -> None:
        parent = model_dir
        while not storage.is_remote(parent) and not parent.exists():
            made.append(parent)
            parent = parent.parent
        folder.mkdir(parents=True)

    hosts.on_first(make)
    try:
        yield folder
    finally:
        if hosts.is_first():
            folder.rmtree(missing_ok=True)
            for parent in made:
                if not any(parent.iterdir()):
                    parent.rmdir()


def train_and_resume(like: TransformerConfig, layout: Layout, folder: epath.Path) -> str:
    """Trains a tiny model in `folder`, redoes the second half, and describes the result.

    Raises FailedError unless the loss falls, and falls alike both times. The model takes its dtype
    and its kernel from `like`.
    """
    run, half = _tiny_run(like, layout), _STEPS // 2

    def losses() -> dict[int, float]:
        steps: list[trainer.Progress] = []
        trainer.train(run, folder, on_step=steps.append)
        return {progress.step: progress.loss for progress in steps}

    def lose_last_checkpoint() -> None:
        storage.remove_atomically(Checkpoint.find(folder).folder)

    try:
        unbroken = losses()
        hosts.on_first(lose_last_checkpoint)
        resumed = losses()
    except UserError as error:  # All that is in the folder was written a moment ago.
        raise FailedError(str(error)) from error
    first, last = unbroken[1], unbroken[_STEPS]
    if not last < first / 2:
        raise FailedError(f"a tiny model's loss went only from {first:.2f} to {last:.2f}")
    if min(resumed) != half + 1:
        raise FailedError(f"the run did not resume from its checkpoint at step {half}")
    apart = max(abs(loss / unbroken[step] - 1) for step, loss in resumed.items())
    if apart > _TOLERANCE:
        raise FailedError(f"the resumed run's loss is {apart:.1%} from the unbroken one's")
    return (
        f"in {folder.parent}, a tiny model's loss fell from {first:.2f} to {last:.2f} in {_STEPS} "
        f"steps, and again from the checkpoint at step {half}"
    )


def _tiny_run(like: TransformerConfig, layout: Layout) -> Run:
    vocabulary, objective = train_vocabulary([], VocabularyRecipe(kind="bytes")), SpanCorruption()
    model = TransformerConfig(
        hidden_size=64, num_layers=1, num_heads=4, mlp_size=128, stacks="encoder_decoder",
        dtype=like.dtype, fused_attention=like.fused_attention,
    )  # fmt: skip
    training = Training(
        batch_size=8 * jax.device_count(), duration=Duration(steps=_STEPS), optimizer=AdamW(),
        schedule=Constant(3e-3), log_period=1, checkpoint_period=_STEPS // 2, layout=layout,
    )  # fmt: skip
    # With only four kinds of token, the loss soon falls far below its start.
    count, window = training.batch_size * _STEPS, objective.window(_INPUTS)
    tokens = vocabulary.ids.ordinary[0] + np.random.default_rng(0).integers(4, size=(count, window))
    rows = ArrayRows(
        {"tokens": tokens.astype(np.int32), "length": np.full(count, window, np.int32)}
    )
    return Run(
        learner=Learner(model, vocabulary.ids, objective), training=training, rows=rows,
        vocabulary=vocabulary, provenance={},
    )  # fmt: skip

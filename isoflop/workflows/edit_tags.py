"""Settles which tags a model that learns to correct gets."""

from collections.abc import Sequence

from isoflop.data.edit_rows import tag_counts
from isoflop.data.edits.tag_vocabulary import commonest_tags, coverage
from isoflop.data.store import TokenStore
from isoflop.errors import UserError
from isoflop.objectives.edit_tagging import EditTagging
from isoflop.tasks import training_data
from isoflop.training.checkpointing.checkpoints import Checkpoint

_USUAL_TAGS = 5000


def tags_for(
    stores: Sequence[TokenStore], size: int | None, start: Checkpoint | None
) -> tuple[str, ...]:
    """Those that `start` has, or else the commonest in `stores`, of which the first is learned."""
    for store in stores:
        if store.about["kind"] != "correction":
            raise UserError(f"FineTuning.tags_from: {store.about['name']} has no corrections.")
    counts = [tag_counts(store["changes"]) for store in stores]
    if start and start.about["objective"]["type"] == EditTagging.__name__:
        tags = tuple(start.about["objective"]["labels"])
        if size is not None and size < len(tags):
            raise UserError(
                f"{start.folder} has {len(tags):,} tags, and keeps them. Unset FineTuning.num_tags."
            )
    else:
        tags = commonest_tags(counts, size or _USUAL_TAGS)
    if (covered := coverage(tags, counts[0])) < 100:
        training_data.say_once(
            f"{stores[0].about['name']}: the {len(tags):,} tags make {covered:.1f}% of the changes "
            "in its training set."
        )
    return tags

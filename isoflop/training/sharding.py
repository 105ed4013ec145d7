"""The device mesh. Batches are split over its `data` axis, and weights are replicated."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from isoflop.errors import UserError


@functools.cache
def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("data",))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def by_example() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec("data"))


def check_batch_size(batch_size: int) -> None:
    if batch_size % mesh().size:
        raise UserError(
            f"BATCH_SIZE is {batch_size}, which {mesh().size} devices cannot share equally."
        )

"""A sum of each array's bits, which is the same however the array is spread over devices."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from isoflop.training.distributed import hosts


def of(tree: Any) -> tuple[dict[str, int], bool]:
    """The sums by path, and whether every number is finite."""
    leaves = jax.tree.leaves_with_path(tree)
    sums, not_finite = [0] * len(leaves), False
    for number, (_, leaf) in enumerate(leaves):
        for part in _parts_here(leaf):
            bits = np.ascontiguousarray(part).view(f"u{part.itemsize}")
            sums[number] = (sums[number] + int(bits.sum(dtype=np.uint64))) % 2**32
            not_finite |= not np.isfinite(part).all()
    *totals, hosts_not_finite = np.asarray(hosts.total([*sums, not_finite])).tolist()
    names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves)
    return dict(zip(names, totals, strict=True)), not hosts_not_finite


def _parts_here(leaf: Any) -> Iterator[np.ndarray]:
    if isinstance(leaf, jax.Array):
        yield from (np.asarray(s.data) for s in leaf.addressable_shards if s.replica_id == 0)
    elif hosts.is_first():
        yield np.asarray(leaf)

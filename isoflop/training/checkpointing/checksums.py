"""Checksums of a checkpoint's arrays and metadata, by which damage is found on reading."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from isoflop.training.distributed import hosts


def of(tree: Any) -> tuple[dict[str, int], bool]:
    """Returns each array's checksum by its path, and whether every number is finite.

    A checksum is a sum of the array's bits, so it is the same however the array is sharded.
    """
    leaves = jax.tree.leaves_with_path(tree)
    sums, not_finite = [0] * len(leaves), False
    for number, (_, leaf) in enumerate(leaves):
        for shard in _local_shards(leaf):
            bits = np.ascontiguousarray(shard).view(f"u{shard.itemsize}")
            sums[number] = (sums[number] + int(bits.sum(dtype=np.uint64))) % 2**32
            not_finite |= not np.isfinite(shard).all()
    *totals, hosts_not_finite = np.asarray(hosts.total([*sums, not_finite])).tolist()
    names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves)
    return dict(zip(names, totals, strict=True)), not hosts_not_finite


def with_own_checksum(about: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metadata with "seal" set to a checksum of its other fields."""
    content = {name: value for name, value in about.items() if name != "seal"}
    return content | {"seal": zlib.crc32(json.dumps(content, sort_keys=True).encode())}


def _local_shards(leaf: Any) -> Iterator[np.ndarray]:
    if isinstance(leaf, jax.Array):
        yield from (np.asarray(s.data) for s in leaf.addressable_shards if s.replica_id == 0)
    elif hosts.is_first():
        yield np.asarray(leaf)

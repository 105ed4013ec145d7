"""A shuffle that keeps no index: any place in any epoch is computed directly."""

import numpy as np
from jaxtyping import Int, UInt64

_ROUNDS = 8


def shuffled(places: Int[np.ndarray, " n"], size: int, seed: int) -> Int[np.ndarray, " n"]:
    """Returns the items at `places` in an endless run of epochs, each a new permutation.

    The permutation is a Feistel network over the next power of four, applied again to whatever
    lands outside range(size).
    """
    epochs, items = np.divmod(places.astype(np.uint64), np.uint64(size))
    keys = _mix(_mix(np.full_like(epochs, seed)) + epochs)
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    pending = np.arange(len(items))
    while pending.size:
        items[pending] = _feistel(items[pending], keys[pending], half_bits)
        pending = pending[items[pending] >= size]
    return items.astype(np.int64)


def _feistel(
    items: UInt64[np.ndarray, " n"], keys: UInt64[np.ndarray, " n"], half_bits: int
) -> UInt64[np.ndarray, " n"]:
    low = (1 << half_bits) - 1
    left, right = items >> half_bits, items & low
    for round_ in range(_ROUNDS):
        left, right = right, left ^ (_mix(keys + (right * _ROUNDS + round_)) & low)
    return (left << half_bits) | right


def _mix(x: UInt64[np.ndarray, " n"]) -> UInt64[np.ndarray, " n"]:
    """SplitMix64's output function."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)

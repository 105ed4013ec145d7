"""Times several implementations in turns, so that a machine's moods hit all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

# Does so many units of work, and returns when the device has finished them.
Work = Callable[[int], object]


def in_turns(contenders: Mapping[str, Work], rounds: int, units: int) -> dict[str, list[float]]:
    """The seconds for one unit, in each round. Compiling comes first and is not timed."""
    for work in contenders.values():
        work(2)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work(units)
            seconds[name].append((time.perf_counter() - started) / units)
    return seconds


def speed_up(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, with the least and the greatest."""
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"

"""IsoFLOP profiles: the sizes of one arm at one budget, the best of them, and the frontier."""

import dataclasses
import math
from collections.abc import Sequence

from isoflop.analysis.statistics.points import Point, overall
from isoflop.analysis.terms import BASELINE


@dataclasses.dataclass(frozen=True)
class Profile:
    """An isoFLOP profile: one arm's overall points at one budget, from the smallest model up."""

    sizes: Sequence[Point]

    @property
    def has_losses(self) -> bool:
        """Whether the sizes have a held-out loss to be ranked by."""
        sound = [point for point in self.sizes if not point.diverged]
        return bool(sound) and all(math.isfinite(point.held_out_loss) for point in sound)

    @property
    def is_held_out(self) -> bool:
        """Whether the best size can be chosen without the reported scores."""
        scored = all(math.isfinite(point.held_out) or point.diverged for point in self.sizes)
        return self.has_losses or scored

    @property
    def best(self) -> Point:
        """The best size, by the first that all have: held-out loss, held-out score, or the score.

        A score also counts what a size would score untrained, which the loss does not.
        """

        def merit(point: Point) -> float:
            if point.diverged:
                return -math.inf
            if self.has_losses:
                return -point.held_out_loss
            return point.held_out if self.is_held_out else point.merit.mean

        return max(self.sizes, key=merit)

    @property
    def is_at_edge(self) -> bool:
        return self.best is self.sizes[0] or self.best is self.sizes[-1]

    @property
    def rivals(self) -> list[Point]:
        """The other sizes that the best does not clearly beat."""
        best = self.best
        others = [point for point in self.sizes if point is not best and not point.diverged]
        leads = [(point, best.merit - point.merit) for point in others]
        return [point for point, lead in leads if lead.mean < 0 or not lead.excludes_zero]


def profiles(points: Sequence[Point]) -> list[Profile]:
    """Returns a profile for each arm and budget that has more than one size."""
    groups: dict[tuple[str, str, float], list[Point]] = {}
    for point in overall(points):
        if point.arm != BASELINE:
            groups.setdefault((point.task, point.arm, point.budget), []).append(point)
    return [
        Profile(sorted(sizes, key=lambda point: point.costs["parameters"]))
        for sizes in groups.values()
        if len(sizes) > 1
    ]


def frontier(points: Sequence[Point]) -> list[Point]:
    """Returns the points of each arm's best size at each budget, and those sizes' baselines.

    The size is chosen once, and used for every task.
    """
    # An unfinished study may have one size with every task, or none yet.
    best = {(p.arm, p.budget): p.model for p in (*reversed(points), *overall(points))}
    best |= {(one.best.arm, one.best.budget): one.best.model for one in profiles(points)}
    chosen = [p for p in points if p.arm != BASELINE and best[p.arm, p.budget] == p.model]
    kept = {*chosen, *baselines_for(chosen, points)}
    return [point for point in points if point in kept]


def baselines_for(chosen: Sequence[Point], points: Sequence[Point]) -> list[Point]:
    """Returns the baselines among `points`, but not those of sizes that no `chosen` point has."""
    others = {p.model for p in points if p.arm != BASELINE} - {p.model for p in chosen}
    return [point for point in points if point.arm == BASELINE and point.model not in others]

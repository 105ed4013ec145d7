"""Results whose truth is known."""

import dataclasses
import math

import numpy as np
import pandas as pd
from scipy import special

from isoflop.analysis.statistics import resamples

BUDGETS = (1e12, 4e12, 1.6e13, 6.4e13)


def rows(arm, values, error=0.0, budget=1e9, **more):
    """A score for each pretraining seed."""
    return pd.DataFrame(
        {"arm": arm, "budget": budget, "pretrain_flops": budget,
         "pretrain_seed": range(len(values)), "finetune_seed": 0,
         "task": "t", "metric": "accuracy", "value": values, "examples": 400,
         "example_error": error} | more
    )  # fmt: skip


def curve(arm, means, budgets=BUDGETS, spread=0.1, **more):
    each = zip(means, budgets, strict=False)
    return pd.concat(rows(arm, [m - spread, m, m + spread], budget=b, **more) for m, b in each)


@dataclasses.dataclass(frozen=True)
class World:
    """A model gets an example right if its skill, plus normal terms of these sizes, is above 0.

    Skill rises with log FLOPs. `trunk` is a seed's luck at all its budgets, `branch` at one.
    `taste` is how much an example suits an arm, and `order` a fine-tuning seed's luck for all.
    """

    seeds: int = 3
    finetune_seeds: int = 1
    examples: int = 800
    difficulty: float = 1.0
    noise: float = 0.5
    taste: float = 0.2
    trunk: float = 0.03
    branch: float = 0.02
    order: float = 0.0

    def skill(self, flops):
        return 0.3 + 0.1 * math.log2(flops / BUDGETS[0]) if flops else 0.0

    def truth(self, flops):
        terms = self.difficulty, self.noise, self.taste, self.trunk, self.branch, self.order
        return 100 * special.ndtr(self.skill(flops) / math.hypot(*terms))

    def studies(self, trials, multipliers):
        """Each with new seeds and examples. An arm does as "a" would on so many times its FLOPs."""
        chance, size = np.random.default_rng(0), self.examples
        draws = chance.multinomial(size, np.full(size, 1 / size), 500).T * (100 / size)
        for _ in range(trials):
            shared = chance.normal(0, self.difficulty, size)
            shared = shared + chance.normal(0, self.order, (self.finetune_seeds, 1))
            names, right = [], []
            for arm, times in {"no_pretraining": 0, "a": 1, **multipliers}.items():
                own = shared + chance.normal(0, self.taste, size)
                for seed, luck in enumerate(chance.normal(0, self.trunk, self.seeds)):
                    for budget in BUDGETS if times else [0.0]:
                        skill = self.skill(times * budget) + luck + chance.normal(0, self.branch)
                        right += list(chance.normal(skill + own, self.noise) > 0)
                        names += [(arm, budget, seed, n) for n in range(self.finetune_seeds)]
            redrawn = np.array(right) @ draws
            table = pd.DataFrame(names, columns=["arm", "budget", "pretrain_seed", "finetune_seed"])
            yield table.assign(
                pretrain_flops=table["budget"], task="t", metric="accuracy", examples=size,
                value=100 * np.mean(right, axis=1), example_error=redrawn.std(axis=1),
                resamples=list(map(resamples.packed, redrawn)),
            )  # fmt: skip

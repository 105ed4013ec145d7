"""The ways to choose positions, as settings that any objective with a `pattern` takes."""

import abc
import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Key

from isoflop.objectives import positions
from isoflop.settings import Settings

Row = Bool[Array, " length"]


class Size(NamedTuple):
    """A sequence's tokens for each clean token, each chosen one and each run of those."""

    clean: int = 0
    chosen: int = 0
    runs: int = 0

    def of(self, length: int, chosen: float, runs: float) -> float:
        return self.clean * (length - chosen) + self.chosen * chosen + self.runs * runs


@dataclasses.dataclass(frozen=True)
class Pattern(Settings, abc.ABC):
    """Chooses about a `density` share of a row's text, and at least one token of any."""

    columns: ClassVar[frozenset[str]] = frozenset()

    @abc.abstractmethod
    def choose(self, key: Key[Array, ""], text: Row, word_starts: Row, density: float) -> Row: ...

    def room(self, size: Size, length: int, density: float) -> int:
        """The places that a sequence of `size` needs. If that varies, its mean plus a deviation."""
        count = int(positions.noise_count(length, density))
        runs = count * (length - count + 1) / length + math.sqrt(length) * density * (1 - density)
        return int(size.of(length, count, min(math.ceil(runs), count)))


@dataclasses.dataclass(frozen=True)
class Scattered(Pattern):
    """The same number of tokens in every full row, anywhere, as in BERT."""

    def choose(self, key: Key[Array, ""], text: Row, word_starts: Row, density: float) -> Row:
        return positions.scattered(key, text, density)


@dataclasses.dataclass(frozen=True)
class Independent(Pattern):
    """A coin is tossed for each token: T5's i.i.d. noise."""

    def choose(self, key: Key[Array, ""], text: Row, word_starts: Row, density: float) -> Row:
        draw = jnp.where(text, jax.random.uniform(key, text.shape), 2)
        return text & ((draw < density) | (draw == draw.min()))

    def room(self, size: Size, length: int, density: float) -> int:
        # Neighbouring tokens cannot both start a run, hence the 1 − 3·coin.
        coin, gain = density * (1 - density), size.chosen - size.clean
        mean = size.of(length, length * density, density + (length - 1) * coin)
        variance = (
            gain**2 + 2 * gain * size.runs * (1 - 2 * density) + size.runs**2 * (1 - 3 * coin)
        )
        usual = math.ceil(mean + math.sqrt(length * coin * variance) - 1e-9)
        room = max(usual, int(size.of(length, 1, 1)) if gain >= 0 else 1)
        return min(room, length) if size.chosen + size.runs <= 1 else room


@dataclasses.dataclass(frozen=True)
class Spans(Pattern):
    """T5's random spans. Unless they may fall `anywhere`, the last one ends the row."""

    mean_length: float = 3.0
    anywhere: bool = False

    def check(self) -> None:
        self.require("mean_length", self.mean_length >= 1, "at least 1")

    def choose(self, key: Key[Array, ""], text: Row, word_starts: Row, density: float) -> Row:
        leading = jnp.arange(len(text)) < text.sum()
        chosen = positions.spans(key, leading, density, self.mean_length, self.anywhere)
        return text & chosen[jnp.cumsum(text) - 1]

    def room(self, size: Size, length: int, density: float) -> int:
        count, runs = positions.span_counts(length, density, self.mean_length)
        return int(size.of(length, int(count), int(runs)))


@dataclasses.dataclass(frozen=True)
class Suffix(Pattern):
    """The end of the row, from a random point. Its share is within `spread` of the density.

    T5 splits anywhere, which is a density and a spread of 0.5. Half of every batch is then padding.
    """

    spread: float = 0.1

    def check(self) -> None:
        self.require("spread", 0 <= self.spread <= 0.5, "from 0 to 0.5")

    def choose(self, key: Key[Array, ""], text: Row, word_starts: Row, density: float) -> Row:
        fewest, most = jnp.asarray(self._counts(np.arange(len(text) + 1), density))[:, text.sum()]
        count = jax.random.randint(key, (), fewest, most + 1)
        return text & (jnp.cumsum(text) > text.sum() - count)

    def room(self, size: Size, length: int, density: float) -> int:
        return int(max(size.of(length, count, 1) for count in self._counts(length, density)))

    def _counts(self, length: np.ndarray | int, density: float) -> np.ndarray:
        counts = [positions.noise_count(length, density + sign * self.spread) for sign in (-1, 1)]
        return np.minimum(counts, np.maximum(np.subtract(length, 1), 1))


@dataclasses.dataclass(frozen=True)
class WholeWords(Pattern):
    """Runs of up to `longest` whole words. As in ALBERT, n are 1/n as likely as one."""

    columns = frozenset({"word_starts"})

    longest: int = 1

    def check(self) -> None:
        self.require_positive("longest")

    def choose(self, key: Key[Array, ""], text: Row, word_starts: Row, density: float) -> Row:
        return positions.whole_words(key, text, word_starts, density, self.longest)

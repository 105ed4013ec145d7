"""What an objective declares and returns to score text. docs/new_objective.md is the guide."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from isoflop.errors import UserError

Quantity = Literal["likelihood", "bound", "pseudo-likelihood", "heuristic"]
Hiding = Literal["text", "token", "word", "suffix", "random"]


@dataclasses.dataclass(frozen=True)
class Scorer:
    """One way to score text. An objective lists its own in `scorers`.

        Scorer("pll_word_l2r", "pseudo-likelihood", hides="word")

    Attributes:
        name: what results call it. It is stored with them, so keep it.
        kind: what its sums are. A "likelihood" and a lower "bound" of one give bits per byte. The
            others compare only with scores of the same name.
        hides: the rows that `score_tokens` gets for each text, by what is `hidden` in them.
            "text": one row, in which all of the text is scored.
            "token": a copy for each token, which alone is hidden and scored.
            "word", "suffix": the same, with the rest of its word or of the text hidden too.
            "random": `draws` copies, with k of the n tokens hidden and scored at a weight of n/k.
        draws: how many times each row is scored, with other random keys. The scores are averaged.
        added: the most tokens that it adds to a row, such as 2 for [CLS] and [SEP].
        rewrites: a decoder writes as many tokens as the row has, so a lone one needs room for both.
        needs: weights without which it is passed over, by their top-level names.
    """

    name: str
    kind: Quantity
    hides: Hiding = "text"
    draws: int = 1
    added: int = 2
    rewrites: bool = False
    needs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for field, allowed in ("kind", get_args(Quantity)), ("hides", get_args(Hiding)):
            if (value := getattr(self, field)) not in allowed:
                raise UserError(f"Scorer.{field} is one of {', '.join(allowed)}, not {value!r}.")
        if self.draws < 1:
            raise UserError(f"Scorer.draws must be at least 1, not {self.draws}.")

    @property
    def bounds_likelihood(self) -> bool:
        """Whether its sums are a text's log-likelihood, or a lower bound of it."""
        return self.kind in ("likelihood", "bound")


LEFT_TO_RIGHT = Scorer("left_to_right", "likelihood", added=0)
PLL_WORD_L2R = Scorer("pll_word_l2r", "pseudo-likelihood", hides="word")
PLL_ORIGINAL = Scorer("pll_original", "pseudo-likelihood", hides="token")


class TokenScores(NamedTuple):
    """What `score_tokens` returns.

    Attributes:
        values: the score of the token at each of `batch["positions"]`, in nats.
        candidates: the likeliest token at each. Of several, each is put in that place and scored,
            and the best counts. Without any, tokens of the context are tried.
    """

    values: Float[Array, "batch slots"]
    candidates: Int[Array, "batch slots count"] | None = None

    @classmethod
    def of_logits(
        cls, logits: Float[Array, "batch slots vocabulary"], batch: Mapping[str, Array]
    ) -> "TokenScores":
        """Returns the scores of `batch["targets"]`, given the logits at `batch["positions"]`."""
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return cls(-losses, logits.argmax(axis=-1)[..., None])


def after_start(
    batch: Mapping[str, Array], start: int
) -> tuple[Int[Array, "batch length"], Int[Array, "batch slots"]]:
    """Returns a causal model's inputs, and where its outputs predict `batch["targets"]`.

    A row that `begins` a document gets the token `start` before it.
    """
    tokens, begins = batch["tokens"], batch["begins"][:, None]
    shifted = jnp.pad(tokens[:, :-1], ((0, 0), (1, 0)), constant_values=start)
    return jnp.where(begins, shifted, tokens), jnp.maximum(batch["positions"] - 1 + begins, 0)

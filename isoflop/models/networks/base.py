"""Network: the base class of what can stand in for the transformer's layers."""

import abc
import dataclasses
from typing import Any, ClassVar

import flax.linen as nn

from isoflop.data.token_ids import TokenIds
from isoflop.errors import UserError
from isoflop.models.randomness import KeyStream
from isoflop.settings import Settings

# These change only the transformer's layers.
_OF_LAYERS = ("adapter_size", "layer_sets", "local_window", "num_kv_heads")


@dataclasses.dataclass(frozen=True)
class Network(Settings, abc.ABC):
    """Your own layers, for `TransformerConfig.network`. docs/extending.md has a whole example.

    The methods get that TransformerConfig, whose `num_layers`, `hidden_size`, `dropout_rate` and
    `compute_dtype` they must follow.

    Attributes:
        causal: a token's state depends on no later token. Such a network is a decoder, or each
            half of a two-way model. Any other is an encoder.
    """

    causal: ClassVar[bool] = False

    @abc.abstractmethod
    def stack(self, config: Any, random: KeyStream) -> nn.Module:
        """Returns a module that takes `(embedded, length, documents)` and lists its layers' states.

        All states are [batch, length, hidden_size]. No state may depend on the padding after a
        row's `length`, or on a token with another id in `documents`, which is [batch, length].
        """

    def embeddings(self, config: Any, ids: TokenIds) -> nn.Module | None:
        """Returns a module with the `__call__` and `logits` of `Embeddings`, or None for those."""
        return None

    def require_fit(self, config: Any) -> None:
        """Raises a UserError if the config asks for what this network cannot do."""
        name = type(self).__name__
        is_causal = config.is_two_way or config.reads_leftwards
        if config.stacks == "encoder_decoder" or is_causal != self.causal:
            how = "one way, as objectives/bilm.gin and objectives/causal_lm.gin do"
            raise UserError(
                f"{name} cannot be read as this config asks, with the stacks {config.stacks!r}. It "
                f"is one stack that reads {how if self.causal else 'both ways, as an encoder'}."
            )
        if field := next((field for field in _OF_LAYERS if getattr(config, field)), None):
            raise UserError(f"TransformerConfig.{field} is for transformer layers, not for {name}.")

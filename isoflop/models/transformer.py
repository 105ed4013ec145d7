"""The backbone: embeddings with an encoder, a decoder or both."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from isoflop.data.token_ids import TokenIds
from isoflop.models.config import TransformerConfig
from isoflop.models.embeddings import Embeddings, Logits, Tokens
from isoflop.models.randomness import KeyStream
from isoflop.models.stack import Mask, Memory, Stack, StackOutput


class Transformer(nn.Module):
    """What pretraining leaves behind. Masks say which positions are real; ids never do.

    Attributes:
        ids: the vocabulary's size and special tokens.
        random: the source of dropout's masks.
    """

    config: TransformerConfig
    ids: TokenIds
    random: KeyStream

    def setup(self) -> None:
        config = self.config
        self.embeddings = Embeddings(config, self.ids.size)
        if config.has_encoder:
            self.encoder = Stack(config, config.num_layers, self.random)
        if config.has_decoder:
            self.decoder = Stack(config, config.decoder_depth, self.random, causal=True)

    def encode(self, tokens: Tokens, mask: Mask, segments: Tokens | None = None) -> StackOutput:
        """Reads text with the encoder or, if there is none, from left to right with the decoder."""
        stack = self.encoder if self.config.has_encoder else self.decoder
        return stack(self.embeddings(tokens, mask, segments), mask)

    def target_logits(self, inputs: Tokens, mask: Mask, targets: Tokens) -> Logits:
        """Predicts each target from the inputs and the targets before it."""
        return self.decode(inputs, mask, self.remember(inputs, mask), targets)

    def remember(self, inputs: Tokens, mask: Mask) -> Memory | None:
        return Memory(self.encode(inputs, mask).final, mask) if self.config.has_encoder else None

    def decode(self, inputs: Tokens, mask: Mask, memory: Memory | None, targets: Tokens) -> Logits:
        # Padding among the targets needs no mask: it comes last, and nothing sees ahead.
        tokens = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=self.ids.pad)
        real = jnp.ones_like(tokens, bool)
        if memory is None:
            # A lone decoder reads the inputs first, moved right to end where the targets begin.
            padding, roll = (~mask).sum(axis=1), jax.vmap(jnp.roll)
            tokens = jnp.concatenate([roll(inputs, padding), tokens], axis=1)
            real = jnp.concatenate([roll(mask, padding), real], axis=1)
        states = self.decoder(self.embeddings(tokens, real), real, memory).final
        return self.embeddings.logits(states[:, -targets.shape[1] :])

"""Which set of weights each layer of a stack uses, when layers share them."""

import numpy as np
from jaxtyping import Int

from isoflop.models.config import TransformerConfig


def sets_used(config: TransformerConfig, module: str, depth: int) -> Int[np.ndarray, " depth"]:
    """Returns the index of the weights that each layer uses for `module`, such as "attention".

    With 3 sets for 6 layers, the patterns of Takase and Kiyono (2023) are:

        sequence        0 0 1 1 2 2
        cycle           0 1 2 0 1 2
        reversed_cycle  0 1 2 2 1 0
    """
    layer, sets = np.arange(depth), config.layer_sets or depth
    part = "attention" if "attention" in module else "mlp"
    if sets == depth or config.shared_part not in ("layer", part):
        return layer
    if config.sharing_pattern == "sequence":
        return layer * sets // depth
    reverses = config.sharing_pattern == "reversed_cycle"
    in_last_cycle = layer // sets == (depth - 1) // sets
    return np.where(reverses & in_last_cycle, sets - 1 - layer % sets, layer % sets)

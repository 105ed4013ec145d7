"""Rewrites a linear classifier as ELECTRA's, which in Transformers always has a hidden layer.

gelu(z) − gelu(−z) = z, so two hidden units for each label give exactly the same logits.
"""

import jax
import numpy as np

from isoflop.objectives.downstream.head import LABEL_HEAD
from isoflop.objectives.learner import Params


def fits(params: Params) -> bool:
    """Whether the hidden layer would be wide enough: two units for each label."""
    width, labels = params[LABEL_HEAD]["logits"]["kernel"].shape
    return 2 * labels <= width


def with_hidden_layer(params: Params) -> Params:
    """Returns `params` with a GELU pooler and a classifier that give the linear one's logits."""
    linear = params[LABEL_HEAD]["logits"]
    width, labels = linear["kernel"].shape
    signs = np.eye(labels, width, dtype=np.float32) - np.eye(labels, width, labels, np.float32)
    hidden = {"kernel": linear["kernel"] @ signs, "bias": np.zeros(width, np.float32)}
    head = {"kernel": signs.T, "bias": linear["bias"]}
    return params | {"pooler": {"transform": hidden}, LABEL_HEAD: {"logits": head}}


def without_hidden_layer(params: Params) -> Params | None:
    """Inverts `with_hidden_layer`, or gives None if the head is not one that it made."""
    bias = params[LABEL_HEAD]["logits"]["bias"]
    kernel = params["pooler"]["transform"]["kernel"][:, : len(bias)]
    linear = {name: part for name, part in params.items() if name != "pooler"}
    linear[LABEL_HEAD] = {"logits": {"kernel": kernel, "bias": bias}}
    same = fits(params) and jax.tree.all(
        jax.tree.map(np.array_equal, with_hidden_layer(linear), params)
    )
    return linear if same else None

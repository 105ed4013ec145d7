"""A second transformer, written from the papers with no thought for speed.

Each layer has arrays of its own, heads are looped over, and every position gets logits.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np


def unstacked(params):
    """Turns each stack's `layers` into a list of layers."""
    if not isinstance(params, dict):
        return params
    return {
        name: [
            jax.tree.map(lambda array, n=n: array[n], part)
            for n in range(len(jax.tree.leaves(part)[0]))
        ]
        if name == "layers"
        else unstacked(part)
        for name, part in params.items()
    }


def dense(w, x):
    return x @ w["kernel"] + w.get("bias", 0)


def norm(config, w, x):
    if config.norm == "layer":
        x = x - x.mean(-1, keepdims=True)
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + config.norm_epsilon) * w["scale"] + w.get(
        "bias", 0
    )


def activate(config, x):
    return jnp.maximum(x, 0) if config.activation == "relu" else x * jax.scipy.stats.norm.cdf(x)


def bucket(offset, causal):
    count, first, distance = (
        (32, 0, max(-offset, 0)) if causal else (16, 16 * (offset > 0), abs(offset))
    )
    if distance < count // 2:
        return first + distance
    far = count // 2 + int(
        math.log2(distance / (count // 2)) / math.log2(128 / (count // 2)) * (count // 2)
    )
    return first + min(far, count - 1)


def attention(config, w, x, memory, visible, bias):
    query, key, value = dense(w["query"], x), dense(w["key"], memory), dense(w["value"], memory)
    heads = []
    for head in range(config.num_heads):
        own = slice(head * config.head_width, (head + 1) * config.head_width)
        logits = query[..., own] @ key[..., own].mT
        logits /= math.sqrt(config.head_width) if config.scale_attention else 1
        logits += 0 if bias is None else bias[head]
        heads.append(jax.nn.softmax(jnp.where(visible, logits, -1e9)) @ value[..., own])
    return dense(w["out"], jnp.concatenate(heads, -1))


def stack(config, w, x, real, causal=False, memory=None, memory_real=None):
    length = x.shape[1]
    x = dense(w["input_projection"], x) if "input_projection" in w else x
    visible = real[:, None, :] & (np.tri(length, dtype=bool) if causal else True)
    bias = None
    if config.positions == "relative":
        buckets = [[bucket(k - q, causal) for k in range(length)] for q in range(length)]
        bias = w["relative_bias"]["embedding"][:, np.array(buckets)]
    pre = config.norm_position == "pre"
    for layer in w["layers"]:
        for name in ["attention", *["cross_attention"] * (memory is not None), "mlp"]:
            h = norm(config, layer[f"{name}_norm"], x) if pre else x
            if name == "attention":
                x += attention(config, layer[name], h, h, visible, bias)
            elif name == "cross_attention":
                x += attention(config, layer[name], h, memory, memory_real[:, None, :], None)
            else:
                x += dense(layer[name]["down"], activate(config, dense(layer[name]["up"], h)))
            x = x if pre else norm(config, layer[f"{name}_norm"], x)
    return norm(config, w["final_norm"], x) if pre else x


def embed(config, w, tokens):
    x = w["tokens"]["embedding"][tokens]
    if config.positions == "learned":
        x += w["positions"]["embedding"][: tokens.shape[1]] + w["segments"]["embedding"][0]
    return norm(config, w["norm"], x) if config.embedding_norm else x


def token_loss(config, embeddings, states, targets, counted, bias=0, z_loss=0):
    states /= math.sqrt(states.shape[-1]) if config.scale_tied_output else 1
    logits = states @ embeddings["tokens"]["embedding"].T + bias
    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(targets, logits.shape[-1])).sum(-1)
    return ((losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2) * counted).sum() / counted.sum()


def masked_loss(config, embeddings, encoder, head, masked, text):
    states = stack(config, encoder, embed(config, embeddings, masked), text.real)
    states = norm(config, head["norm"], activate(config, dense(head["transform"], states)))
    return token_loss(config, embeddings, states, text.tokens, text.marked, head["bias"])


def mlm_loss(learner, w, shown):
    model = w["backbone"]
    return masked_loss(
        learner.model, model["embeddings"], model["encoder"], w["mlm_head"],
        shown["inputs"].tokens, shown["text"],
    )  # fmt: skip


def rtd_loss(learner, w, shown):
    config, model, text, inputs = (
        learner.model,
        w["backbone"],
        shown["text"],
        shown["inputs"].tokens,
    )
    generator = masked_loss(
        learner.objective.generator.config(config), model["embeddings"], w["generator"],
        w["generator_head"], shown["masked"].tokens, text,
    )  # fmt: skip
    states = stack(config, model["encoder"], embed(config, model["embeddings"], inputs), text.real)
    head = w["discriminator_head"]
    logits = dense(head["logit"], activate(config, dense(head["transform"], states)))[..., 0]
    losses = -jax.nn.log_sigmoid(jnp.where(inputs == text.tokens, -logits, logits))
    return generator + 50 * (losses * text.real).sum() / text.real.sum()


def span_loss(learner, w, shown):
    config, model, inputs, targets = learner.model, w["backbone"], shown["inputs"], shown["targets"]
    embeddings = model["embeddings"]
    memory = stack(config, model["encoder"], embed(config, embeddings, inputs.tokens), inputs.real)
    shifted = jnp.concatenate([0 * targets.tokens[:, :1], targets.tokens[:, :-1]], 1)
    states = stack(
        config, model["decoder"], embed(config, embeddings, shifted), targets.real, True, memory,
        inputs.real,
    )  # fmt: skip
    return token_loss(config, embeddings, states, targets.tokens, targets.real, z_loss=1e-4)

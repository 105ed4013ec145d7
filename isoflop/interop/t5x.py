"""Imports and exports checkpoints of T5X's `examples.t5` network."""

import logging
import re
from collections.abc import Mapping

from etils import epath

from isoflop.data.tokenizers.imported_pieces import plain_ids
from isoflop.data.vocabulary import FILE_NAME, Vocabulary
from isoflop.errors import UserError
from isoflop.interop import portable, t5x_files
from isoflop.interop.portable import Portable
from isoflop.interop.tensor_names import Naming, Tensor, within
from isoflop.models import TransformerConfig
from isoflop.objectives.learner import BACKBONE
from isoflop.objectives.span_corruption import T5S_SPAN_CORRUPTION

logger = logging.getLogger(__name__)

_GIN_NAME = "config.gin"
_TABLE = "token_embedder/embedding"
# Flax's GELU is the approximation.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh"}
_ATTENTIONS = {
    "encoder": {"attention": ("attention", "pre_attention_layer_norm")},
    "decoder": {
        "attention": ("self_attention", "pre_self_attention_layer_norm"),
        "cross_attention": ("encoder_decoder_attention", "pre_cross_attention_layer_norm"),
    },
}
# Networks that isoflop does not import, each with a pattern for a name that only it has.
_OTHER_NETWORKS = {
    "the scanned layers of T5X's scalable_t5": r"(encoder/encoder|decoder/decoder)/",
    "a relative position bias in each layer, as in umT5": r"\w+/layers_\d+/relpos_bias/",
    "an embedding table for each stack, or a decoder alone": r"decoder/token_embedder/",
    "the layer names of Flax's T5 from before T5X": r"\w+/encoder(decoder)?block_\d+/",
}


def naming(gated: bool) -> Naming:
    modules = {"embeddings/tokens": "token_embedder", "embeddings/output": "decoder/logits_dense"}
    for stack, attentions in _ATTENTIONS.items():
        mlp = {"gate": "wi_0", "up": "wi_1"} if gated else {"up": "wi"}
        layer = within("mlp/", "mlp/", mlp | {"down": "wo"}) | {"mlp_norm": "pre_mlp_layer_norm"}
        for ours, (theirs, norm) in attentions.items():
            layer |= {f"{ours}/{p}": f"{theirs}/{p}" for p in ("query", "key", "value", "out")}
            layer[f"{ours}_norm"] = norm
        outside = {
            "final_norm": f"{stack}_norm",
            "relative_bias/embedding": "relpos_bias/rel_embedding",
        }
        modules |= within(
            f"{stack}/", f"{stack}/", within("layers/", "layers_{n}/", layer) | outside
        )
    leaves = {leaf: f"/{leaf}" for leaf in ("kernel", "scale", "embedding")}
    return Naming(within(f"{BACKBONE}/", "", modules), leaves)


def read_model(step: epath.Path, vocabulary: Vocabulary | None = None) -> Portable:
    """Reads a T5X checkpoint. It holds no config, so the architecture is inferred from shapes.

    Without a `vocabulary`, the one beside it is used, or else text is ids written as numbers.
    """
    tensors = t5x_files.read_tensors(step)
    for network, pattern in _OTHER_NETWORKS.items():
        if name := next((name for name in tensors if re.match(pattern, name)), None):
            raise UserError(
                f"{step} has {network} ({name}). isoflop imports only t5x.examples.t5's network."
            )

    def shape(name: str) -> tuple[int, ...]:
        if name not in tensors:
            raise UserError(f"{step} lacks the tensor {name}.")
        return tensors[name].read().shape

    def depth(stack: str) -> int:
        found = (re.match(rf"{stack}/layers_(\d+)/", name) for name in tensors)
        return 1 + max((int(layer[1]) for layer in found if layer), default=0)

    gated = "encoder/layers_0/mlp/wi_0/kernel" in tensors
    (rows, width), (heads, buckets) = shape(_TABLE), shape("encoder/relpos_bias/rel_embedding")
    model = TransformerConfig(
        stacks="encoder_decoder",
        hidden_size=width,
        num_layers=depth("encoder"),
        num_decoder_layers=depth("decoder"),
        num_heads=heads,
        head_size=shape("encoder/layers_0/attention/out/kernel")[0] // heads,
        mlp_size=shape("encoder/layers_0/mlp/wo/kernel")[0],
        relative_buckets=buckets,
        gated_mlp=gated,
        activation=_activation(step, gated),  # type: ignore[arg-type]
        tie_output="decoder/logits_dense/kernel" not in tensors,
    )
    vocabulary = vocabulary or _vocabulary(step, rows)
    model = portable.with_rows(model, rows, vocabulary.ids, f"{step}: {_TABLE}")
    shapes, names = portable.shapes_under(T5S_SPAN_CORRUPTION, model, vocabulary.ids), naming(gated)
    _refuse_others(tensors, names.names(shapes))
    return Portable(model, vocabulary, T5S_SPAN_CORRUPTION, names.read(tensors, shapes, str(step)))


def write_model(folder: epath.Path, source: Portable) -> None:
    """Writes checkpoint_0, config.gin and the vocabulary. Refuses what T5X's network cannot be."""
    model = source.model
    activation = next((t for t, ours in _ACTIVATIONS.items() if ours == model.activation), "relu")
    nearest = TransformerConfig(
        stacks="encoder_decoder",
        activation=_ACTIVATIONS[activation],  # type: ignore[arg-type]
        **{
            name: getattr(model, name)
            for name in (
                "hidden_size", "num_layers", "num_decoder_layers", "num_heads", "head_size",
                "mlp_size", "gated_mlp", "tie_output",
            )
        },
    )  # fmt: skip
    if differences := model.differences(nearest):
        raise UserError(f"T5X's network is not this architecture: {'; '.join(differences)}.")
    if "decoder" not in source.params[BACKBONE]:
        raise UserError("This checkpoint was tuned without its decoder, and T5X needs one.")
    if pad := source.vocabulary.ids.pad:
        raise UserError(f"T5X pads, and starts its decoder, with id 0. This model uses {pad}.")
    weights = {BACKBONE: source.params[BACKBONE]}
    weights = portable.relative_bias_times(model.relative_bias_scale, weights)
    t5x_files.write_tensors(folder / "checkpoint_0", naming(model.gated_mlp).write(weights))

    config = {
        "vocab_size": source.rows,
        "emb_dim": model.hidden_size,
        "num_heads": model.num_heads,
        "num_encoder_layers": model.num_layers,
        "num_decoder_layers": model.decoder_depth,
        "head_dim": model.head_width,
        "mlp_dim": model.mlp_size,
        "mlp_activations": (activation, "linear") if model.gated_mlp else (activation,),
        "logits_via_embedding": model.tie_output,
    }
    header = "from __gin__ import dynamic_registration\nfrom t5x.examples.t5 import network\n\n"
    bindings = "".join(f"network.T5Config.{name} = {value!r}\n" for name, value in config.items())
    (folder / _GIN_NAME).write_text(header + bindings)
    source.vocabulary.save(folder)


def _activation(step: epath.Path, gated: bool) -> str:
    file = step.parent / _GIN_NAME
    text = file.read_text("utf-8") if file.exists() else ""
    if found := re.search(r"""^[^#\n]*mlp_activations\s*=[\s\\]*[(\[]\s*['"](\w+)""", text, re.M):
        if found[1] not in _ACTIVATIONS:
            raise UserError(f"{file}: isoflop's transformer has no activation {found[1]!r}.")
        return _ACTIVATIONS[found[1]]
    usual, version = ("gelu", "1.1") if gated else ("relu", "1.0")
    logger.info("No %s names the activation, so it is %s, as in T5 %s.", file, usual, version)
    return _ACTIVATIONS[usual]


def _vocabulary(step: epath.Path, rows: int) -> Vocabulary:
    if (step.parent / FILE_NAME).exists():
        return Vocabulary.load(step.parent)
    logger.warning(
        "T5X keeps no vocabulary with its weights, so this model's text is ids written as "
        "numbers. Pass --vocabulary with its SentencePiece model."
    )
    return Vocabulary(plain_ids(rows))


def _refuse_others(tensors: Mapping[str, Tensor], known: set[str]) -> None:
    if others := sorted(tensors.keys() - known):
        raise UserError(f"{tensors[others[0]].file} holds {others[0]}, which is no part of T5.")

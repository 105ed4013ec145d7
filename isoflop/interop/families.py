"""BERT, ELECTRA, RoBERTa, ALBERT and GPT-2, in Transformers' names. T5 has a file of its own."""

import dataclasses

from isoflop.interop.family import Family, HeadLayout
from isoflop.interop.t5_family import T5
from isoflop.interop.tensor_names import within

_ACTIVATIONS = {
    "relu": {"activation": "relu"},
    "gelu": {"activation": "gelu"},
    "gelu_new": {"activation": "gelu_tanh"},
    "gelu_pytorch_tanh": {"activation": "gelu_tanh"},
}
_EMBEDDINGS = {
    "tokens": "word_embeddings",
    "positions": "position_embeddings",
    "segments": "token_type_embeddings",
    "norm": "LayerNorm",
}
_BERT_LAYER = {
    "attention/query": "attention.self.query",
    "attention/key": "attention.self.key",
    "attention/value": "attention.self.value",
    "attention/out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp/up": "intermediate.dense",
    "mlp/down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_ALBERT_LAYER = {
    "attention/query": "attention.query",
    "attention/key": "attention.key",
    "attention/value": "attention.value",
    "attention/out": "attention.dense",
    "attention_norm": "attention.LayerNorm",
    "mlp/up": "ffn",
    "mlp/down": "ffn_output",
    "mlp_norm": "full_layer_layer_norm",
}
_GPT2_LAYER = {
    "attention_norm": "ln_1",
    "attention/query": "attn.c_attn",
    "attention/key": "attn.c_attn",
    "attention/value": "attn.c_attn",
    "attention/out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp/up": "mlp.c_fc",
    "mlp/down": "mlp.c_proj",
}
_CLASSIFIER = {"label_head/logits": "classifier"}
_POINTERS = {"label_head/logits": "qa_outputs"}
_TWO_LAYER_CLASSIFIER = {
    "pooler/transform": "classifier.dense",
    "label_head/logits": "classifier.out_proj",
}


def _encoder(base: str, layers: str = "layer.{n}.", layer: dict = _BERT_LAYER) -> dict[str, str]:
    return within("backbone/embeddings/", f"{base}.embeddings.", _EMBEDDINGS) | within(
        "backbone/encoder/layers/", f"{base}.encoder.{layers}", layer
    )


def _aliases(base: str, output: str, bias: str) -> dict[str, str]:
    """Returns patterns for other spellings: a bare backbone's, TensorFlow's, a tied output's."""
    return {
        r"^(?=embeddings|encoder\.|pooler\.)": f"{base}.",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        rf"^{output}\.weight$": f"{base}.embeddings.word_embeddings.weight",
        rf"^{output}\.bias$": bias,
    }


def _mlm_head(transform: str, norm: str, bias: str) -> dict[str, str]:
    return {"mlm_head/transform": transform, "mlm_head/norm": norm, "mlm_head/bias": bias}


_BERT_MLM = _mlm_head(
    "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.bias"
)
_ALBERT_MLM = _mlm_head("predictions.dense", "predictions.LayerNorm", "predictions.bias")

BERT = Family(
    model_type="bert",
    stacks=("encoder",),
    style={
        "positions": "learned", "embedding_norm": True, "norm": "layer", "norm_position": "post",
        "use_bias": True, "scale_attention": True, "scale_tied_output": False,
        "embedding_std": 0.02, "dropout_in_mlp": False, "pooler": "tanh",
    },
    settings={
        "hidden_size": "hidden_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "mlp_size": "intermediate_size",
        "max_positions": "max_position_embeddings",
        "num_segments": "type_vocab_size",
        "norm_epsilon": "layer_norm_eps",
        "weight_std": "initializer_range",
    },
    choices={"hidden_act": _ACTIVATIONS},
    defaults={
        "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "intermediate_size": 3072, "max_position_embeddings": 512, "type_vocab_size": 2,
        "layer_norm_eps": 1e-12, "initializer_range": 0.02, "hidden_act": "gelu",
        "position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True,
    },
    dropouts=("hidden_dropout_prob", "attention_probs_dropout_prob"),
    modules=_encoder("bert") | {"pooler/transform": "bert.pooler.dense"},
    heads={
        "sequence": HeadLayout("BertForSequenceClassification", _CLASSIFIER, {"pooler": "tanh"}),
        "choice": HeadLayout("BertForMultipleChoice", _CLASSIFIER, {"pooler": "tanh"}),
        "token": HeadLayout("BertForTokenClassification", _CLASSIFIER),
        "qa": HeadLayout("BertForQuestionAnswering", _POINTERS),
        "pairs": HeadLayout(
            "BertForPreTraining",
            _BERT_MLM | {"pair_head/logits": "cls.seq_relationship"},
            {"pooler": "tanh"},
        ),
        "mlm": HeadLayout("BertForMaskedLM", _BERT_MLM),
        None: HeadLayout("BertModel"),
    },
    aliases=_aliases("bert", "cls.predictions.decoder", "cls.predictions.bias"),
    unused=r"\.(position|token_type)_ids$",
)  # fmt: skip

ELECTRA = dataclasses.replace(
    BERT,
    model_type="electra",
    style={**BERT.style, "pooler": None},
    settings={**BERT.settings, "embedding_size": "embedding_size"},
    defaults={
        **BERT.defaults,
        "embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4,
        "intermediate_size": 1024, "summary_type": "first", "summary_use_proj": True,
        "summary_activation": "gelu",
    },
    modules=_encoder("electra")
    | {"backbone/encoder/input_projection": "electra.embeddings_project"},
    heads={
        "sequence": HeadLayout(
            "ElectraForSequenceClassification", _TWO_LAYER_CLASSIFIER, {"pooler": "gelu"}
        ),
        "choice": HeadLayout(
            "ElectraForMultipleChoice",
            _CLASSIFIER | {"pooler/transform": "sequence_summary.summary"},
            {"pooler": "gelu"},
        ),
        "token": HeadLayout("ElectraForTokenClassification", _CLASSIFIER),
        "qa": HeadLayout("ElectraForQuestionAnswering", _POINTERS),
        "rtd": HeadLayout(
            "ElectraForPreTraining",
            {
                "discriminator_head/transform": "discriminator_predictions.dense",
                "discriminator_head/logit": "discriminator_predictions.dense_prediction",
            },
        ),
        "mlm": HeadLayout(
            "ElectraForMaskedLM",
            _mlm_head(
                "generator_predictions.dense",
                "generator_predictions.LayerNorm",
                "generator_lm_head.bias",
            ),
            {"activation": "gelu"},
        ),
        None: HeadLayout("ElectraModel"),
    },
    aliases=_aliases("electra", "generator_lm_head", "generator_lm_head.bias"),
    # The released files hold a projection even where the widths are equal.
    unused=rf"{BERT.unused}|embeddings_project",
)  # fmt: skip

ROBERTA = dataclasses.replace(
    BERT,
    model_type="roberta",
    modules=_encoder("roberta"),
    heads={
        "sequence": HeadLayout(
            "RobertaForSequenceClassification", _TWO_LAYER_CLASSIFIER, {"pooler": "tanh"}
        ),
        "choice": HeadLayout(
            "RobertaForMultipleChoice",
            _CLASSIFIER | {"pooler/transform": "roberta.pooler.dense"},
            {"pooler": "tanh"},
        ),
        "token": HeadLayout("RobertaForTokenClassification", _CLASSIFIER),
        "qa": HeadLayout("RobertaForQuestionAnswering", _POINTERS),
        "mlm": HeadLayout(
            "RobertaForMaskedLM",
            _mlm_head("lm_head.dense", "lm_head.layer_norm", "lm_head.bias"),
            {"activation": "gelu"},
        ),
        None: HeadLayout("RobertaModel"),
    },
    aliases=_aliases("roberta", "lm_head.decoder", "lm_head.bias"),
    unused=rf"{BERT.unused}|\.pooler\.",
    positions_follow_pad=True,
)  # fmt: skip

ALBERT = dataclasses.replace(
    BERT,
    model_type="albert",
    style={**BERT.style, "always_project": True},
    settings={**ELECTRA.settings, "layer_sets": "num_hidden_groups"},
    defaults={
        **BERT.defaults,
        "embedding_size": 128, "hidden_size": 4096, "num_attention_heads": 64,
        "intermediate_size": 16384, "num_hidden_groups": 1, "inner_group_num": 1,
        "hidden_act": "gelu_new",
    },
    modules=_encoder("albert", "albert_layer_groups.{n}.albert_layers.0.", _ALBERT_LAYER)
    | {
        "backbone/encoder/input_projection": "albert.encoder.embedding_hidden_mapping_in",
        "pooler/transform": "albert.pooler",
    },
    heads={
        "sequence": HeadLayout("AlbertForSequenceClassification", _CLASSIFIER, {"pooler": "tanh"}),
        "choice": HeadLayout("AlbertForMultipleChoice", _CLASSIFIER, {"pooler": "tanh"}),
        "token": HeadLayout("AlbertForTokenClassification", _CLASSIFIER),
        "qa": HeadLayout("AlbertForQuestionAnswering", _POINTERS),
        "pairs": HeadLayout(
            "AlbertForPreTraining",
            _ALBERT_MLM | {"pair_head/logits": "sop_classifier.classifier"},
            {"pooler": "tanh"},
        ),
        "mlm": HeadLayout("AlbertForMaskedLM", _ALBERT_MLM),
        None: HeadLayout("AlbertModel"),
    },
    aliases=_aliases("albert", "predictions.decoder", "predictions.bias"),
)  # fmt: skip

GPT2 = Family(
    model_type="gpt2",
    stacks=("decoder",),
    style={
        "positions": "learned", "norm": "layer", "use_bias": True, "scale_attention": True,
        "scale_tied_output": False, "embedding_std": 0.02, "dropout_in_mlp": False,
    },
    settings={
        "hidden_size": "n_embd",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "mlp_size": "n_inner",
        "max_positions": "n_positions",
        "norm_epsilon": "layer_norm_epsilon",
        "weight_std": "initializer_range",
    },
    choices={
        "activation_function": _ACTIVATIONS,
        "tie_word_embeddings": {True: {"tie_output": True}, False: {"tie_output": False}},
    },
    defaults={
        "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
        "layer_norm_epsilon": 1e-5, "initializer_range": 0.02, "activation_function": "gelu_new",
        "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    dropouts=("resid_pdrop", "embd_pdrop", "attn_pdrop"),
    modules={
        "backbone/embeddings/tokens": "transformer.wte",
        "backbone/embeddings/positions": "transformer.wpe",
        "backbone/embeddings/output": "lm_head",
        "backbone/decoder/final_norm": "transformer.ln_f",
    }
    | within("backbone/decoder/layers/", "transformer.h.{n}.", _GPT2_LAYER),
    heads={
        "token": HeadLayout("GPT2ForTokenClassification", _CLASSIFIER),
        "qa": HeadLayout("GPT2ForQuestionAnswering", _POINTERS),
        "text": HeadLayout("GPT2LMHeadModel"),
        None: HeadLayout("GPT2Model"),
    },
    transposed="(output|logits)/kernel$",
    aliases={r"^(?=(h|wte|wpe|ln_f)\.)": "transformer."},
    unused=r"\.attn\.(masked_)?bias$",
)  # fmt: skip

FAMILIES = {family.model_type: family for family in (T5, BERT, ELECTRA, ROBERTA, ALBERT, GPT2)}

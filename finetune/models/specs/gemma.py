"""Gemma 2 and 3 normalise after each sublayer too, and alternate windows with full attention."""

from dataclasses import replace

from transformers import PreTrainedModel

from finetune.models.specs.base import ModelSpec


def gemma2(model: PreTrainedModel) -> ModelSpec:
    return replace(_gemma(model), attention_softcap=model.config.attn_logit_softcapping)


def gemma3(model: PreTrainedModel) -> ModelSpec:
    """Gemma 3 has QK norms in place of the soft cap, and a second RoPE for its windowed layers."""
    return replace(
        _gemma(model),
        qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
        rope_layer_type="self_attn.layer_type",
    )


def _gemma(model: PreTrainedModel) -> ModelSpec:
    return ModelSpec(
        mlp_norm="pre_feedforward_layernorm",
        post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        sliding_window="self_attn.sliding_window",
        softmax_scale="self_attn.scaling",
        # The multimodal model ignores the cap in its text config, and so does this.
        logit_softcap=getattr(model.config, "final_logit_softcapping", None),
        zero_centred_norms=True,
    )

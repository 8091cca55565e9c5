"""Gemma normalises after each sublayer too, and alternates windows with full attention.

Gemma 2 and 3 run fused blocks. Gemma 4 keeps its own, with their per-layer inputs and shared KV.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor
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


def gemma4_arguments() -> dict[str, Any]:
    return {"shared_kv_states": _SharedKV()}


class _SharedKV:
    """Holds, by layer type, the keys and values that Gemma 4's later layers reuse.

    The stock model has a dict here. The compiler would guard on its size, which has changed by the
    time that a block is recomputed, and compile that block again.
    """

    def __setitem__(self, layer_type: str, keys_values: tuple[Tensor, Tensor]) -> None:
        setattr(self, layer_type, keys_values)

    def __getitem__(self, layer_type: str) -> tuple[Tensor, Tensor]:
        return getattr(self, layer_type)

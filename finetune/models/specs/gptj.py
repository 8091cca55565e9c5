"""GPT-J has one norm for attention and the MLP, and interleaved RoPE from a stored table."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from finetune.models.hf_compat import gptj_rope_table
from finetune.models.specs.base import ModelSpec


def gptj(model: PreTrainedModel) -> ModelSpec:
    return ModelSpec(
        blocks="h",
        final_norm="ln_f",
        embedding_dropout="drop",
        attention="attn",
        attention_norm="ln_1",
        qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        attention_out="attn.out_proj",
        mlp_norm="ln_1",
        mlp_up=("mlp.fc_in",),
        activation="mlp.act",
        mlp_down="mlp.fc_out",
        residual_dropouts=("attn.resid_dropout", "mlp.dropout"),
        attention_dropout="attn_pdrop",
        parallel_residual=True,
        gated_mlp=False,
        gqa=False,
        rotary_dim=gptj_rope_table(model.base_model).shape[1],
        interleaved_rope=True,
        rope_cos_sin=_cos_sin,
    )


def _cos_sin(
    backbone: Any, positions: Tensor, recompute: bool, _: str | None
) -> tuple[Tensor, ...]:
    sin, cos = gptj_rope_table(backbone, recompute).chunk(2, -1)
    return cos[positions], sin[positions]

"""GPT-NeoX and Pythia have a fused QKV projection, partial RoPE and an ungated GELU MLP."""

from transformers import PreTrainedModel

from finetune.models.specs.base import ModelSpec


def gpt_neox(model: PreTrainedModel) -> ModelSpec:
    return ModelSpec(
        final_norm="final_layer_norm",
        embedding_dropout="emb_dropout",
        attention="attention",
        qkv=("attention.query_key_value",),
        attention_out="attention.dense",
        mlp_up=("mlp.dense_h_to_4h",),
        activation="mlp.act",
        mlp_down="mlp.dense_4h_to_h",
        residual_dropouts=("post_attention_dropout", "post_mlp_dropout"),
        parallel_residual=model.config.use_parallel_residual,
        gated_mlp=False,
        gqa=False,
        qkv_by_head=True,
        rotary_dim=2 * len(model.base_model.rotary_emb.inv_freq),
        needs_centring=True,
    )

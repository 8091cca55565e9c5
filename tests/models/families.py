"""Small random models of today's families, with every option that changes what they compute."""

from tests.support import tiny_model

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = GROUPED | WINDOWS | {"query_pre_attn_scalar": 24}
GEMMA_4 = GROUPED | {
    "num_hidden_layers": 4,
    "sliding_window": 8,
    "layer_types": 2 * WINDOWS["layer_types"],
    "global_head_dim": 32,
    "final_logit_softcapping": 2.0,
    "vocab_size_per_layer_input": 512,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 80,  # Some of the sample data is longer, and some shorter.
    "short_factor": [1.0] * 6,
    "long_factor": [4.0] * 6,
}
PHI = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}
DELTA_NET = GROUPED | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
BALANCED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
QWEN_MOE = BALANCED | {"num_experts": 6, "moe_intermediate_size": 32}

FUSED = {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA),
    "phi3": ("phi3", PHI | {"sliding_window": 8}),
    "phi4": ("phi3", PHI | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 80}),
    "qwen3-moe": (
        "qwen3_moe",
        GROUPED
        | QWEN_MOE
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
    ),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4, "sliding_window": 8}),
    "gpt-oss": ("gpt_oss", GROUPED | WINDOWS | BALANCED | {"num_local_experts": 4}),
}
OWN_BLOCKS = {
    "gemma4": (
        "gemma4_text",
        GEMMA_4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA_4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "enable_moe_block": True}
        | {"num_global_key_value_heads": 1, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        DELTA_NET | QWEN_MOE | {"shared_expert_intermediate_size": 32},
    ),
}
FAMILIES = FUSED | OWN_BLOCKS
MIXTURES = ("qwen3-moe", "mixtral", "gpt-oss", "gemma4-moe", "qwen3.5-moe")


def family_model(name, **changes):
    model_type, options = FAMILIES[name]
    model = tiny_model(model_type, **options | changes)
    for path, weight in model.named_parameters():
        # Gemma 4 has no softmax scale but this. At 1, its attention would be one-hot.
        if model_type == "gemma4_text" and "k_norm" in path:
            weight.data /= len(weight) ** 0.5
        if path.endswith("A_log"):  # A fresh layer forgets its state at once, and hides any leak.
            weight.data.uniform_(-4, -1)
    return model

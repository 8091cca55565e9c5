"""Small models of the families whose weights are stored in unusual ways."""

from tests.support import tiny_model

_GQA = {"num_key_value_heads": 1, "head_dim": 32}
_CHANGES = {
    "qwen3_moe": _GQA | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": _GQA | {"num_local_experts": 4},
    "gpt_oss": _GQA | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32},
    "gemma3_text": _GQA | {"hidden_size": 48},
    "qwen3_5_text": _GQA
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}


def small_model(family):
    return tiny_model(family, **_CHANGES.get(family, {}))

"""Tiny MoE and multimodal models of the real classes."""

import copy

import torch
from transformers import AutoConfig, AutoModelForMultimodalLM

from tests.support import VOCABULARY, tiny_model

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
}
GEMMA_4 = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16}
TEXT_ONLY = {
    "qwen3_moe": EXPERTS,
    "qwen2_moe": SHARED,
    "qwen3_next": SHARED | QWEN_3_5,
    "mixtral": LOCAL_EXPERTS,
    "gpt_oss": LOCAL_EXPERTS,
    "qwen3_5_text": QWEN_3_5,
    "qwen3_5_moe_text": SHARED | QWEN_3_5,
    "gemma4_text": GEMMA_4,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VIT = TOWER | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
QWEN_VIT = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_VIT |= {"out_hidden_size": 64, "num_position_embeddings": 16, "patch_size": 2}
LLAMA_4_VIT = VIT | dict.fromkeys(("projector_input_dim", "projector_output_dim"), 32)
GEMMA_4_VIT = TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
MULTIMODAL = {  # the settings of the text model, and those of the vision tower
    "gemma3": ({}, VIT),
    "gemma4": (GEMMA_4 | {"pad_token_id": 0}, GEMMA_4_VIT | {"position_embedding_size": 16}),
    "qwen3_5": (QWEN_3_5, QWEN_VIT),
    "qwen3_5_moe": (SHARED | QWEN_3_5, QWEN_VIT),
    "llama4": (LOCAL_EXPERTS | {"intermediate_size_mlp": 64}, LLAMA_4_VIT),
    "mistral3": ({"model_type": "mistral"}, VIT | {"model_type": "pixtral", "head_dim": 16}),
    "llava": ({"model_type": "llama"}, VIT | {"model_type": "clip_vision_model"}),
    "llava_next": ({"model_type": "llama"}, VIT | {"model_type": "clip_vision_model"}),
}


def tiny_checkpoint(kind, **changes):
    """Return a model with noise on its weights. `changes` apply to the text model's config."""
    if kind not in MULTIMODAL:
        return tiny_model(kind, **copy.deepcopy(TEXT | TEXT_ONLY.get(kind, {}) | changes))
    text, vision = copy.deepcopy(MULTIMODAL[kind])
    tying = {key: changes[key] for key in changes.keys() & {"tie_word_embeddings"}}
    config = AutoConfig.for_model(
        kind, text_config=TEXT | text | changes, vision_config=vision, **tying
    )
    torch.manual_seed(0)
    model = AutoModelForMultimodalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model

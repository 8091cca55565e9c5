"""Llama, Mistral, and Qwen 2 and 3."""

from typing import Any

from torch import nn

from finetune.models.decoder import FusedCausalLM
from finetune.models.specs.base import BlockModules
from finetune.ops.kernels.rope import QKVLayout


class Llama(FusedCausalLM):
    def parts(self, block: Any) -> BlockModules:
        attention, mlp, config = block.self_attn, block.mlp, self.model.config
        # Mistral has one window for all layers, and Qwen's layers each know their own.
        has_window = config if config.model_type == "mistral" else attention
        has_norms = hasattr(attention, "q_norm")
        return BlockModules(
            attention,
            block.input_layernorm,
            (attention.q_proj, attention.k_proj, attention.v_proj),
            attention.o_proj,
            block.post_attention_layernorm,
            (mlp.gate_proj, mlp.up_proj),
            mlp.act_fn,
            mlp.down_proj,
            head_norms=(attention.q_norm, attention.k_norm) if has_norms else None,
            window=getattr(has_window, "sliding_window", None),
        )

    def head_layout(self) -> QKVLayout:
        return QKVLayout(self.num_heads, self.num_kv_heads, self.head_dim, rotary_dim=self.head_dim)

    def final_norm(self) -> nn.Module:
        return self.model.model.norm
